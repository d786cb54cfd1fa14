"""Jobs in a share of their live memory under `--spill`, beside the tools that need them rewritten.

A case is JOB[+WAY][:SHARE], such as `denoise:0.25` or `chat+device_map:0.5`. Each runs in a fresh
process, as does an unlimited run of each job. The ways are:

    compile           torch.compile, of the unlimited run too
    neighbour         no cap, on a card that another process has filled up to the share
    device_map        accelerate's dispatch, as `device_map="auto"` does it, in place of `--spill`
    cpu_offload       accelerate's, in place of `--spill`
    group_offloading  diffusers', in place of `--spill`
"""

import argparse
import random
import sys
import time
from statistics import median
from typing import Any, NamedTuple

import oversize
import spill
import summary
import torch
import turns
import workloads
from torch import nn

CASES = """
    denoise:0.5 denoise:0.25 denoise+compile:0.5 denoise+group_offloading denoise+cpu_offload
    lora_7b:0.5 lora_7b:0.25 chat:0.5 chat+device_map:0.5 sft:0.5
    denoise+neighbour:0.5 lora_7b+neighbour:0.5 chat+neighbour:0.5 sft+neighbour:0.5
    vit+neighbour:0.5 seresnext+neighbour:0.5
"""
PEERS = ("device_map", "cpu_offload", "group_offloading")
# Steps are warm from the fifth. A case stops after enough of those, or after so many seconds of them.
SETTLING, WARM_STEPS, WARM_SECONDS = 4, 8, 2.0
Run = dict[str, Any]


class Case(NamedTuple):
    job: str
    way: str = ""
    share: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Case":
        name, _, share = text.partition(":")
        job, _, way = name.partition("+")
        return cls(job, way, float(share) if share else None)

    def unlimited(self) -> "Case":
        return Case(self.job, self.way if self.way == "compile" else "")

    def start(self) -> turns.Worker:
        spills = self.share and self.way not in PEERS
        settings = {"VRAMP_SPILL": "auto"} if spills else {"VRAMP_ENABLE": "1"}
        return turns.Worker([__file__, "--work", f"{self.job}+{self.way}"], settings)


def adapted(model: nn.Module, way: str, room: int | None) -> Any:
    if way == "compile":
        return torch.compile(model)
    if way == "group_offloading":
        from diffusers.hooks import apply_group_offloading

        model, gpu = nn.Sequential(model.cpu()), torch.device("cuda")
        apply_group_offloading(model, gpu, num_blocks_per_group=1, use_stream=True)
    elif way == "cpu_offload":
        from accelerate import cpu_offload

        cpu_offload(model.cpu(), torch.device("cuda"))
    elif way == "device_map":
        from accelerate import dispatch_model, infer_auto_device_map

        limits, whole = {0: room, "cpu": 1 << 40}, list(model._no_split_modules)  # type: ignore[arg-type]
        places = infer_auto_device_map(model.cpu(), limits, no_split_module_classes=whole)
        dispatch_model(model, places)
    torch.cuda.reset_peak_memory_stats()
    return model


def work(case: Case) -> None:
    workloads.import_libraries(case.job)

    def answer(room: int | None, steps: int | None = None) -> Run:
        if steps == 0:
            return {"context": torch.cuda.mem_get_info()}
        if room and case.way in ("", "compile"):
            workloads.set_limit(room)
        oversize.adapt = lambda model: adapted(model, case.way, room)
        began = time.perf_counter()
        step, times, results = workloads.prepare(case.job), list[float](), []
        loading = time.perf_counter() - began
        random.seed(0)
        settling, warm = (1, 1) if case.way in PEERS else (SETTLING, WARM_STEPS)
        while len(times) < settling + warm and sum(times[settling:]) < WARM_SECONDS:
            began = time.perf_counter()
            results.append(step())
            times.append(time.perf_counter() - began)
        peak = torch.cuda.max_memory_allocated()
        return {
            "loading": loading,
            "times": times,
            "warm": times[settling:],
            "results": results,
            "peak": peak,
        }

    turns.serve(answer)


def measure(case: Case, worker: turns.Worker, live: int) -> Run:
    room = int(case.share * live) if case.share else None
    filler = None
    if case.way == "neighbour" and room:
        worker.ask(room=None, steps=0)
        filler = torch.empty(torch.cuda.mem_get_info()[0] - room, dtype=torch.uint8, device="cuda")
    run = worker.ask(room=room)
    worker.close()
    del filler
    torch.cuda.empty_cache()
    return run


def row(case: Case, run: Run, usual: Run) -> list[str]:
    name = [case.job, case.way, f"{case.share:.0%}" if case.share else ""]
    if "error" in run or "error" in usual:
        return [*name, run.get("error", "its unlimited run failed")]
    base = median(usual["warm"])
    is_same = all(a == b for a, b in zip(run["results"], usual["results"], strict=False))
    return [
        *name,
        f"{1e3 * base:.0f}",
        f"{median(run['warm']) / base:.3f}",
        " ".join(f"{took / base:.2f}" for took in run["times"]),
        f"{run['loading']:.1f}",
        f"{run['peak'] / usual['peak']:.0%} of {usual['peak'] >> 20}",
        "same" if is_same else "differ",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases", nargs="*", type=Case.parse, default=[*map(Case.parse, CASES.split())]
    )
    parser.add_argument("--work", type=Case.parse, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work)
    order = dict.fromkeys(each for case in options.cases for each in (case.unlimited(), case))
    workers = {case: case.start() for case in order}
    for worker in workers.values():
        worker.wait_until_ready()
    title = f"{torch.cuda.get_device_name()}, link {spill.link_speed() / 1e9:.0f} GB/s"
    runs: dict[Case, Run] = {}
    rows = []
    for case, worker in workers.items():
        runs[case] = measure(case, worker, runs.get(case.unlimited(), {}).get("peak", 0))
        if case != case.unlimited():
            rows.append(row(case, runs[case], runs[case.unlimited()]))
            print(*rows[-1], file=sys.stderr)
    header = ["Job", "Way", "Share", "Unlimited, ms", "Warm", "Each step", "Loading, s"]
    print(summary.table(title, [*header, "Peak, MiB", "Results"], rows))


if __name__ == "__main__":
    main()
