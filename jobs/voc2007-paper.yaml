# The paper's recipe on VOC2007.
data: voc2007
recipe: paper
gpus: 1
