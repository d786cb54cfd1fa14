"""Training frameworks, and the batch-size finders that rely on the out-of-memory error."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.gpu.support import allow, block
from tests.helpers import MIB

pytestmark = pytest.mark.gpu


def test_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=2)
    data = [{"input_ids": torch.arange(32), "labels": torch.arange(32)}] * 64
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=30,
        learning_rate=1e-2,
        logging_steps=10,
        save_steps=20,
        bf16=True,
        skip_memory_metrics=False,
        report_to=[],
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    assert trainer.train().metrics["train_mem_gpu_peaked_delta"] > 0
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2


def test_accelerates_batch_size_finder():
    utils = pytest.importorskip("accelerate.utils")
    allow(700 * MIB)

    @utils.find_executable_batch_size(starting_batch_size=256)
    def step(batch_size):
        block(batch_size * 10 * MIB, 1)
        return batch_size

    assert 35 <= step() <= 70


def test_lightnings_batch_size_finder(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Hungry(lightning.LightningModule):
        batch_size = 2

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch):
            block(len(batch) * 10 * MIB, 1)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def train_dataloader(self):
            return DataLoader(torch.ones(4096, 4), self.batch_size)

    allow(1000 * MIB)
    trainer = lightning.Trainer(default_root_dir=tmp_path, devices=1, logger=False, max_steps=3)
    model = Hungry()
    assert lightning.tuner.Tuner(trainer).scale_batch_size(model, mode="power") == 64
    model.batch_size = 16
    trainer.fit(model)
    assert trainer.global_step == 3
