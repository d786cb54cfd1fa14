#!/usr/bin/env bash
# The GPU tests, under vramp. Arguments go to pytest. PYTHON is the interpreter to use.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python}
mib=$(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits)
pytest=("$python" -m vramp run -- "$python" -m pytest "$@")

status=0
"${pytest[@]}" -n $((mib / 16000)) --dist loadgroup tests/gpu --ignore tests/gpu/test_sharing.py || status=$?
# These fill the whole card.
"${pytest[@]}" tests/gpu/test_sharing.py || status=$?
exit "$status"
