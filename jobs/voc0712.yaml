# The fast recipe on VOC07+12.
data: voc0712
