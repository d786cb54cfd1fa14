"""Jobs in a share of their live memory under `--spill`, beside the tools that need them rewritten.

A case is JOB[+WAY][:SHARE], such as `denoise:0.25` or `chat+device_map:0.5`. Each runs in a fresh
process, as does an unlimited run of each job. The ways are:

    compile           torch.compile, of the unlimited run too
    exact             20 steps with deterministic kernels, whose bits must be stock PyTorch's
    checkpoint        each block is checkpointed, in place of `--spill`
    as_checkpoint     the share is of what that case's peak was
    neighbour         no cap, on a card that another process has filled up to the share
    device_map        accelerate's dispatch, as `device_map="auto"` does it, in place of `--spill`
    cpu_offload       accelerate's, in place of `--spill`
    group_offloading  diffusers', in place of `--spill`
"""

import argparse
import gc
import os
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
from torch.utils.checkpoint import checkpoint

CASES = """
    denoise:0.5 denoise:0.25 denoise+compile:0.5 denoise+group_offloading denoise+cpu_offload
    lora_7b:0.5 lora_7b:0.25 chat:0.5 chat+device_map:0.5 sft:0.5
    resnet50:0.5 resnet50:0.33 resnet50:0.25 seresnext:0.5 seresnext:0.33 seresnext:0.25
    vit:0.5 vit:0.33
"""
PEERS = ("device_map", "cpu_offload", "group_offloading")
BLOCKS = ("Bottleneck", "Block", "LlamaDecoderLayer")
# Steps are warm from the ninth, or from the fifth if they are slow. A case stops after enough of
# those, or after so many seconds of them.
SETTLING, SETTLING_SECONDS, WARM_STEPS, WARM_SECONDS = range(4, 9), 6.0, 10, 2.0
EXACT_STEPS = 20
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
        return Case(self.job, self.way if self.way in ("compile", "exact") else "")

    def start(self) -> turns.Worker:
        spills = self.share and self.way not in PEERS
        settings = {"VRAMP_SPILL": "auto"} if spills else {"VRAMP_ENABLE": "1"}
        if self == Case(self.job, "exact"):
            settings = {}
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


def checkpoint_blocks() -> None:
    def checkpointed(forward: Any) -> Any:
        return lambda *args, **options: checkpoint(forward, *args, use_reentrant=False, **options)

    for kind in {type(module) for module in modules() if type(module).__name__ in BLOCKS}:
        kind.forward = checkpointed(kind.forward)


def modules() -> list[nn.Module]:
    return [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]


def checksum() -> int:
    """Of the bits of every weight and buffer."""
    tensors = (t for each in modules() for t in (*each.parameters(False), *each.buffers(False)))
    return sum(int(tensor.detach().flatten().view(torch.int16).sum()) for tensor in tensors)


def steps_of(step: workloads.Step, way: str) -> Run:
    times, results = list[float](), list[float]()

    def take_step() -> None:
        began = time.perf_counter()
        results.append(step())
        times.append(time.perf_counter() - began)

    random.seed(0)
    while len(times) < (1 if way in PEERS else SETTLING[0]) or (
        way not in PEERS and len(times) < SETTLING[-1] and sum(times[1:]) < SETTLING_SECONDS
    ):
        take_step()
    settling = len(times)
    while len(times) < settling + WARM_STEPS and sum(times[settling:]) < WARM_SECONDS:
        take_step()
    while way == "exact" and len(times) < EXACT_STEPS:
        take_step()
    return {"times": times, "warm": times[settling:], "results": results}


def work(case: Case) -> None:
    if case.way == "exact":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        # torchvision would spend minutes compiling its deterministic `roi_align`.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    workloads.import_libraries(case.job)

    def answer(room: int | None, steps: int | None = None) -> Run:
        if steps == 0:
            return {"context": torch.cuda.mem_get_info()}
        if room and case.way not in ("neighbour", *PEERS):
            workloads.set_limit(room)
        oversize.adapt = lambda model: adapted(model, case.way, room)
        began = time.perf_counter()
        step = workloads.prepare(case.job)
        loading = time.perf_counter() - began
        if case.way == "checkpoint":
            checkpoint_blocks()
        run = steps_of(step, case.way)
        peak = torch.cuda.max_memory_allocated()
        return run | {"loading": loading, "peak": peak, "sum": case.way == "exact" and checksum()}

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
    is_same = (run["results"], run["sum"]) == (usual["results"], usual["sum"])
    return [
        *name,
        f"{1e3 * base:.0f}",
        f"{median(run['warm']) / base:.3f}",
        " ".join(f"{took / base:.2f}" for took in run["times"]),
        f"{run['loading']:.1f}",
        f"{run['peak'] / usual['peak']:.0%} of {usual['peak'] >> 20}",
        ("same" if is_same else "differ") if case.way == "exact" else "",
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
        whole = Case(case.job, "checkpoint") if case.way == "as_checkpoint" else case.unlimited()
        runs[case] = measure(case, worker, runs.get(whole, {}).get("peak", 0))
        if case != case.unlimited():
            rows.append(row(case, runs[case], runs[case.unlimited()]))
            print(*rows[-1], file=sys.stderr)
    header = ["Job", "Way", "Share", "Unlimited, ms", "Warm", "Each step", "Loading, s"]
    print(summary.table(title, [*header, "Peak, MiB", "Bits"], rows))


if __name__ == "__main__":
    main()
