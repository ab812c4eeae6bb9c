# VOC07+12: both years' trainval, scored on VOC2007's test.
parts:
  voc2007: {data: voc2007, splits: {trainval: trainval, test: test}}
  voc2012: {data: voc2012, splits: {trainval: trainval}}
