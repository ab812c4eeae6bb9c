# The WSTDN paper's Table 4: WSDDN against WSTDN, under the modules that were made for WSDDN.
data: voc2007
seeds: [0, 1, 2]
points: 4
settings:
  architecture: wstdn
  predict.stages: last  # so that the refinement stages decide the scores
  predict.agreement: 0  # and the CAMs have no say
  refine.mtr: false
  refine.bbm: false
rows:
  WSDDN + OIR: {head.context: wsddn, refine.ignore: 0, refine.regression: none}
  WSDDN + OIR + ignore: {head.context: wsddn, refine.ignore: 0.1, refine.regression: none}
  WSDDN + OIR + ignore + REG: {head.context: wsddn, refine.ignore: 0.1, refine.regression: smooth_l1}
  WSTDN + OIR: {refine.ignore: 0, refine.regression: none}
  WSTDN + OIR + ignore: {refine.ignore: 0.1, refine.regression: none}
  WSTDN + OIR + ignore + REG: {refine.ignore: 0.1, refine.regression: smooth_l1}
published:
  WSDDN + OIR: {map_50: 41.2, corloc: 60.6}
  WSDDN + OIR + ignore: {map_50: 42.2, corloc: 60.9}
  WSDDN + OIR + ignore + REG: {map_50: 52.9, corloc: 68.8}
  WSTDN + OIR: {map_50: 45.3, corloc: 63.0}
  WSTDN + OIR + ignore: {map_50: 46.2, corloc: 62.9}
  WSTDN + OIR + ignore + REG: {map_50: 53.9, corloc: 69.8}
