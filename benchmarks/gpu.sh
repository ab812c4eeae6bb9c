#!/usr/bin/env bash
# Every GPU figure in the docs:  benchmarks/gpu.sh ../shared/tools/baseline_step.py voc2007 [KEY=VALUE ...]
# The settings go to the paper's VOC2007 run; train.steps=20000 shortens its schedule.
set -euo pipefail
baseline=$1 data=$2
shift 2
benchmarks=$(dirname "$0")

python -c "import torch; assert torch.cuda.is_available(), 'this needs a GPU'"
python -m pytest "$benchmarks"/../tests/{models,training}
for recipe in fast best; do  # each from an empty cache
    cache=$(mktemp -d)
    WSOD_HOME=$cache python "$benchmarks/measure.py" wsod run "$data" --out "$cache/run" --recipe $recipe
    rm -rf "$cache"
done
python "$benchmarks/paper.py" "$baseline" "$data"
python "$benchmarks/contracam.py" "$data" speed masks --images 256
python "$benchmarks/measure.py" wsod run "$data" --out runs/gpu-paper --recipe paper "$@"
