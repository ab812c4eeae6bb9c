# The paper's recipe on COCO 2014, with a batch that eight GPUs can share.
data: coco2014
recipe: paper
gpus: 1
settings:
  train.batch: 8
  train.steps: 130000
