# The fast recipe on VOC2012.
data: voc2012
settings:
  data.train_split: train  # the test labels are not public, so val is scored
