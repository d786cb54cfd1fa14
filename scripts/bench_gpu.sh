#!/usr/bin/env bash
# The benchmarks that need a GPU. Arguments name the parts to run, and the default is all of them.
# The long benchmarks are cut up, so that a part fits in a short job and can be repeated alone.
# PYTHON is the interpreter to use. RESULTS is the folder in which each part replaces its own files.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python}
results=${RESULTS:-build/results}
all=(compare-1 compare-2 compare-3 spill-1 spill-2 paging record reload autotuning checkpoint sharing
    crowd tables)

measure() {
    rm -f "$results/$part.jsonl"
    "$python" "$@" --results "$results/$part.jsonl"
}

compare() { measure bench/compare.py --rounds 2 --jobs "$@"; }
spill() { measure bench/spill.py --jobs "$@"; }

# Joins whichever parts have been run.
tables() {
    shopt -s nullglob
    local compared=("$results"/compare-*.jsonl) spilled=("$results"/spill-*.jsonl)
    if ((${#compared[@]})); then
        cat "${compared[@]}" >"$results/compare.jsonl"
        "$python" bench/summary.py "$results/compare.jsonl" --chart "$results/held.svg"
    fi
    if ((${#spilled[@]})); then
        cat "${spilled[@]}" >"$results/spill.jsonl"
        "$python" bench/spill.py --jobs --results "$results/spill.jsonl" --chart "$results/spill.svg"
    fi
}

run() {
    case $part in
    compare-1) compare resnet50 llama_varlen generate streams ;;
    compare-2) compare lora_checkpointed detection gnn ;;
    compare-3) compare moe churn-{small,large}-{1,8} churn-{10000,100000}-blocks least start-up ;;
    spill-1) spill resnet50 llama_varlen detection gnn ;;
    spill-2) spill lora_checkpointed generate moe streams ;;
    # From memory, so that no disk is timed. The files take 24 GiB.
    checkpoint) "$python" bench/checkpoint.py --folder /dev/shm ;;
    tables) tables ;;
    *) "$python" "bench/$part.py" ;;
    esac
}

(($#)) || set -- "${all[@]}"
for part; do
    if ! grep -qxF -- "$part" < <(printf '%s\n' "${all[@]}"); then
        echo "There is no part '$part'. The parts are: ${all[*]}" >&2
        exit 2
    fi
done
mkdir -p "$results"
for part; do
    run | tee "$results/$part.txt"
done
