# A search over K, Q, δ, γ1 and γ2, in which weak trials are stopped early.
data: voc2007
samples: 32
asha: true
settings:
  architecture: wstdn
  predict.stages: last
optuna:
  refine.stages: {low: 1, high: 5}
  refine.clusters: {low: 1, high: 5}
  refine.delta: {low: 0.0, high: 0.3}
  refine.gamma1: {low: 0.1, high: 0.6}
  refine.gamma2: {low: 0.35, high: 0.65}
