# The fast recipe on COCO 2017.
data: coco2017
gpus: 1
