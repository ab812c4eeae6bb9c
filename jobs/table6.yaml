# The WSTDN paper's Table 6: what BBM and MTR add. WSTDN* has the recipe's own IoU-ignore
# and regression.
data: voc2007
seeds: [0, 1, 2]
points: 4
settings:
  architecture: wstdn
  predict.stages: last  # so that the refinement stages decide the scores
  predict.agreement: 0  # and the CAMs have no say
  refine.stages: 3  # with fewer, MTR has only one stage to remember
rows:
  WSTDN*: {refine.bbm: false, refine.mtr: false}
  WSTDN* + BBM: {refine.bbm: true, refine.mtr: false}
  WSTDN* + BBM + MTR: {refine.bbm: true, refine.mtr: true}
published:
  WSTDN*: {map_50: 53.9, corloc: 69.8}
  WSTDN* + BBM: {map_50: 54.2, corloc: 70.3}
  WSTDN* + BBM + MTR: {map_50: 54.7, corloc: 70.4}
