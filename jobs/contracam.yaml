# ContraCAM's three uses in training the WSTDN head.
data: voc2007
seeds: [0, 1, 2]
settings:
  architecture: wstdn
rows:
  without: {}
  boxes as proposals: {objects.proposals: true}
  objectness prior: {objects.prior: 0.75}
  background mixup: {objects.mixup: 0.4}
