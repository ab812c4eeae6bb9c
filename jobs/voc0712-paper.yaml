# The paper's recipe on VOC07+12, for as many epochs as VOC2007 gets.
data: voc0712
recipe: paper
gpus: 1
settings:
  train.epochs: 36
