"""One rank. All ranks get the same batches, so training must match a single process's."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.gpu.support import batches, churn, small_model, train

torch.cuda.set_device(0)
dist.init_process_group(sys.argv[1])
inputs = batches(6)
expected = torch.tensor(train(small_model(), inputs))

replicated = torch.nn.parallel.DistributedDataParallel(small_model())
torch.testing.assert_close(torch.tensor(train(replicated, inputs, churn)), expected)

sharded = small_model()
mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")
for module in (sharded[0], sharded[2], sharded):
    fully_shard(module, mesh=mesh)
torch.testing.assert_close(torch.tensor(train(sharded, inputs, churn)), expected)

print(f"matched on {torch.cuda.get_allocator_backend()}")
dist.destroy_process_group()
