"""Times the steps after a checkpoint is reloaded with no room for its second copy.

Two processes train one model, and take turns. Both restore it and its AdamW state by an unchanged
`load_state_dict(torch.load(path))`. One has the whole card, and the other has `--spill` and a cap.
"""

import argparse
import tempfile
import time
from statistics import median
from typing import Any

import summary
import torch
import turns
import workloads

SETTINGS = {"unlimited": {"VRAMP_ENABLE": "1"}, "capped": {"VRAMP_SPILL": "8G"}}
WIDTH, LAYERS, BATCH = 4096, 16, 256
# As a multiple of the steps' own peak.
CAP = 1.02
# The reload leaves tensors on the host, so these steps are shown one by one.
FIRST_STEPS = 3
LATER_STEPS = 20


def work(is_capped: bool, folder: str | None) -> None:
    torch.manual_seed(0)
    layers = (torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS))
    model, batch = torch.nn.Sequential(*layers), torch.randn(BATCH, WIDTH, device="cuda")
    # At the default rate this model diverges, and its losses end as NaN, which equals nothing.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> dict[str, Any]:
        began = time.perf_counter()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.item(), "ms": 1e3 * (time.perf_counter() - began)}

    def reload() -> dict[str, Any]:
        on_card = torch.cuda.memory_allocated()
        if is_capped:
            workloads.set_limit(int(CAP * torch.cuda.max_memory_allocated()))
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            torch.save([model.state_dict(), optimizer.state_dict()], file.name)
            began = time.perf_counter()
            weights, state = torch.load(file.name)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            del weights, state
            torch.cuda.synchronize()
            took = time.perf_counter() - began
        # Statistics count only the card, so what they now lack lies on the host.
        return {"ms": 1e3 * took, "on_host": on_card - torch.cuda.memory_allocated()}

    turns.serve(lambda action: {"step": step, "reload": reload}[action]())


def measure(folder: str | None) -> str:
    place = ["--folder", folder] if folder else []
    workers = [turns.Worker([__file__, "--work", n, *place], SETTINGS[n]) for n in SETTINGS]
    for worker in workers:
        worker.wait_until_ready()

    def both(action: str) -> list[dict[str, Any]]:
        return [worker.ask(action=action) for worker in workers]

    def row(title: str, rounds: list[list[dict[str, Any]]]) -> list[str]:
        times = [f"{median(run['ms'] for run in runs):,.1f}" for runs in zip(*rounds, strict=True)]
        return [title, *times, summary.spread([ours["ms"] / free["ms"] for free, ours in rounds])]

    before = [both("step") for _ in range(FIRST_STEPS + LATER_STEPS)]
    loads = both("reload")
    after = [both("step") for _ in range(FIRST_STEPS + LATER_STEPS)]
    for worker in workers:
        worker.close()
    rows = [
        row("A step before", before[FIRST_STEPS:]),
        row("The reload", [loads]),
        *(row(f"Step {index + 1} after", [after[index]]) for index in range(FIRST_STEPS)),
        row("A later step", after[FIRST_STEPS:]),
    ]
    title = f"The reload left {loads[1]['on_host'] >> 20:,} MiB on the host. Times, in ms:"
    same = all(free["loss"] == ours["loss"] for free, ours in after)
    table = summary.table(title, ["", *SETTINGS, "capped / unlimited"], rows)
    return f"{table}\nThe losses {'are identical' if same else 'DIFFER'}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write the checkpoint, of 3 GiB")
    parser.add_argument("--work", choices=SETTINGS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(options.work == "capped", options.folder)
    else:
        print(measure(options.folder))


if __name__ == "__main__":
    main()
