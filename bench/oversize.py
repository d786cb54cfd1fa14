"""Jobs that people try to run on too small a card. The command line is that of workloads.py.

Their shapes are fixed and their weights random. They know of no allocator and no pager.
"""

from collections.abc import Callable
from typing import Any

import torch
import workloads
from torch import nn
from workloads import Loss, Step, workload

workloads.LIBRARIES |= {
    "seresnext": ["timm"],
    "vit": ["timm"],
    "sft": [workloads.LLAMA],
    "lora_7b": [workloads.LLAMA, "peft"],
    "denoise": [],
    "chat": [workloads.LLAMA],
}

# What a benchmark does to a model for inference before it runs, such as compiling it.
adapt: Callable[[nn.Module], Any] = lambda model: model  # noqa: E731


def llama(layers: int, hidden: int, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        num_key_value_heads=8,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def accumulating(model: nn.Module, loss_of_batch: Loss, batches: int) -> Step:
    """As Hugging Face's Trainer does by default: it accumulates, clips, and uses a fused AdamW."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    def step() -> Any:
        for _ in range(batches):
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of_batch() / batches
            loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


@workload(4)
def seresnext() -> Step:
    """A classifier of large images, in fp32. Nearly all its memory is activations."""
    import timm

    model = timm.create_model("seresnext50_32x4d").cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    labels = torch.randint(1000, (16,), device="cuda")

    def step() -> Any:
        optimizer.zero_grad()
        images = torch.randn(16, 3, 480, 768, device="cuda")
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


@workload(4)
def vit() -> Step:
    """ViT-L/16 at batch 64. Weights and their state are a third of its memory."""
    import timm

    with torch.device("cuda"):
        model = timm.create_model("vit_large_patch16_224")
    labels = torch.randint(1000, (64,), device="cuda")

    def loss() -> Any:
        images = torch.randn(64, 3, 224, 224, device="cuda")
        return nn.functional.cross_entropy(model(images), labels)

    return workloads.trainer(model, loss)


@workload(2)
def sft() -> Step:
    """Full fine-tuning of 1.3B parameters, with four batches to a step."""
    model = llama(20, 2048, torch.float32)
    return accumulating(model, workloads.language_loss(model, 2, 2048, 2048), batches=4)


@workload(2)
def lora_7b() -> Step:
    """LoRA with checkpointing on 7B frozen parameters in bf16, which are most of its memory."""
    from peft import LoraConfig, get_peft_model

    base = llama(32, 4096, torch.bfloat16)
    base.gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).train()
    return accumulating(model, workloads.language_loss(model, 2, 2048, 2048), batches=1)


@workload(4)
def denoise() -> Step:
    """One step of sampling from a diffusion transformer of 7B parameters, with guidance."""

    def block() -> nn.Module:
        return nn.TransformerEncoderLayer(
            3072, 24, 12288, 0.0, "gelu", batch_first=True, norm_first=True, dtype=torch.bfloat16
        )

    with torch.device("cuda"):
        model = adapt(nn.Sequential(*(block() for _ in range(60))))

    @torch.no_grad()
    def step() -> Any:
        latents = torch.randn(2, 4608, 3072, device="cuda", dtype=torch.bfloat16)
        return model(latents).float().std().item()

    return step


@workload(1)
def chat() -> Step:
    """Decoding 16 tokens from 7B parameters. Each token reads every weight, so the link decides."""
    model = adapt(llama(32, 4096, torch.bfloat16).eval())

    def step() -> Any:
        ids = torch.randint(32000, (8, 256), device="cuda")
        lengths = {"min_new_tokens": 16, "max_new_tokens": 16}
        mask = torch.ones_like(ids)
        out = model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)
        return out.sum().item()

    return step


if __name__ == "__main__":
    workloads.main()
