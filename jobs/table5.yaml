# The WSTDN paper's Table 5: its encoders against plain self-attention.
data: voc2007
seeds: [0, 1, 2]
points: 4
settings:
  architecture: wstdn
  predict.stages: last  # so that the refinement stages decide the scores
  predict.agreement: 0  # and the CAMs have no say
  refine.mtr: false
  refine.bbm: false
  refine.ignore: 0
  refine.regression: none
rows:
  WSDDN + OIR: {head.context: wsddn}
  WSTDN + OIR: {head.context: wstdn}
  Single-head + OIR: {head.context: single_head}
  Multi-head + OIR: {head.context: multi_head}
published:
  WSDDN + OIR: {map_50: 41.2}
  WSTDN + OIR: {map_50: 45.3}
  Single-head + OIR: {map_50: 39.3}
  Multi-head + OIR: {map_50: 38.4}
