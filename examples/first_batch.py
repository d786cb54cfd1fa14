"""Shows the peak of each step of a small convolutional network under cudnn.benchmark.

python examples/first_batch.py
vramp run -- python examples/first_batch.py
"""

import torch
from torch import nn

torch.backends.cudnn.benchmark = True
stages = [nn.Conv2d(3, 64, 7, stride=2, padding=3), nn.MaxPool2d(2)]
for width in (64, 128, 256):
    stages += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU()]
    stages += [nn.Conv2d(width, 2 * width, 3, stride=2, padding=1), nn.ReLU()]
model = nn.Sequential(*stages, nn.Conv2d(512, 512, 3, padding=1)).cuda()
images = torch.randn(128, 3, 224, 224, device="cuda")

for step in range(3):
    torch.cuda.reset_peak_memory_stats()
    model(images).square().mean().backward()
    print(f"step {step}: {torch.cuda.max_memory_allocated() / 2**20:,.0f} MiB")
