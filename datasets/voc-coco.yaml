# VOC2007 with COCO 2017's training images, under VOC's twenty classes.
parts:
  voc2007: {data: voc2007, splits: {trainval: trainval, test: test}}
  coco2017: {data: coco2017, splits: {train: trainval}}
rename:
  airplane: aeroplane
  couch: sofa
  dining table: diningtable
  motorcycle: motorbike
  potted plant: pottedplant
  tv: tvmonitor
keep: [aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse,
       motorbike, person, pottedplant, sheep, sofa, train, tvmonitor]
