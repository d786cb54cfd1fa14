"""The allocations of a training loop of 12 steps. Arguments: what marks its steps, then faults.

Healthy habits that resemble leaks are always there: a bounded queue, state made lazily, and an
output that lingers. Step 7 has a batch three times the usual size.
"""

import collections
import os
import resource
import signal
import sys

import torch
import vramp


def layer(batch):
    return torch.empty(batch << 18, device="cuda")


def head(batch):
    # Like cuBLAS, which takes a workspace under its caller's stack on each new stream.
    sizes = [1024] * (len(workspaces) < 3) + [batch << 19]
    *workspaces[len(workspaces) :], output = [torch.empty(size, device="cuda") for size in sizes]
    return output


marker, *faults = sys.argv[1:]
if "SNAPSHOT" in os.environ:
    torch.cuda.memory._record_memory_history()
weights = [torch.empty(1 << 20, device="cuda") for _ in range(4)]
optimizers = [torch.optim.SGD([torch.zeros(1, requires_grad=True)]) for _ in range(2)]
recent, lazy, workspaces, history = collections.deque(maxlen=4), {}, [], []

for step in torch.utils.data.DataLoader(range(12), None) if marker == "loader" else range(12):
    batch = 12 if step == 7 else 4
    inputs = torch.empty(1024, device="cuda")
    activations = [layer(batch) for _ in range(6)]
    output = head(batch)
    recent.append(torch.empty(1024, device="cuda"))
    if step < 4:
        lazy[step] = torch.empty(1024, device="cuda")
    if "leak" in faults:
        history.append(torch.empty(1 << 18, device="cuda"))  # The leak.
    del activations, inputs
    if "fill-disk" in faults and step == 3:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    if marker == "optimizer":
        for optimizer in optimizers:
            optimizer.step()
    elif marker == "manual":
        vramp.step()

if "SNAPSHOT" in os.environ:
    torch.cuda.memory._dump_snapshot(os.environ["SNAPSHOT"])
if "kill" in faults:
    os.kill(os.getpid(), signal.SIGKILL)
print("finished")
