# The fast recipe on VOC2007.
data: voc2007
