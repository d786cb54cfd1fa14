#!/usr/bin/env bash
# The GPU tests, under vramp. Arguments go to pytest. PYTHON is the interpreter to use.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python}
mib=$(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits)
pytest=("$python" -m vramp run -- "$python" -m pytest "$@")
together=(-n $((mib / 12000)) --dist loadgroup)
# The workloads take turns on an otherwise idle card, and the neighbours fill it.
workloads=tests/gpu/test_workloads.py
sharing=tests/gpu/test_sharing.py

status=0
"${pytest[@]}" "${together[@]}" tests/gpu --ignore $workloads --ignore $sharing || status=$?
"${pytest[@]}" "${together[@]}" $workloads || status=$?
"${pytest[@]}" $sharing || status=$?
exit "$status"
