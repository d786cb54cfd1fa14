"""Shows what DataLoader workers cost, with a dataset in a list and the same in an array.

    vramp run --record list -- python examples/dataloader_workers.py list
    vramp run --record array -- python examples/dataloader_workers.py array
    vramp explain list array

Each worker copies the list as it reads it, and none copies the array. This needs no GPU, and takes
about 1.5 GiB. With a GPU, add --on-gpu to see the warning about workers' contexts.
"""

import argparse
import time

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

COUNT = 500_000
LENGTH = 400


class Captions(Dataset[torch.Tensor]):
    def __init__(self, storage: str, device: str) -> None:
        texts = (b"%0*d" % (LENGTH, index) for index in range(COUNT))
        self.texts = (
            list(texts) if storage == "list" else numpy.fromiter(texts, f"S{LENGTH}", COUNT)
        )
        self.device = device

    def __len__(self) -> int:
        return COUNT

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(len(self.texts[index]), device=self.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", choices=["list", "array"])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--on-gpu", action="store_true", help="make samples on the GPU: a mistake")
    options = parser.parse_args()

    dataset = Captions(options.storage, "cuda" if options.on_gpu else "cpu")
    loader = DataLoader(
        dataset,
        batch_size=1000,
        shuffle=True,
        num_workers=options.workers,
        multiprocessing_context="fork" if options.workers else None,
        collate_fn=total_length,
    )
    characters = 0
    for batch in loader:
        characters += batch
        time.sleep(0.03)  # In place of a training step.
    print(f"read {characters:,} characters")


def total_length(samples: list[torch.Tensor]) -> int:
    return int(torch.stack(samples).sum())


if __name__ == "__main__":
    main()
