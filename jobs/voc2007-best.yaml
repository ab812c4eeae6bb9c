# The best recipe on VOC2007.
data: voc2007
recipe: best
gpus: 1
