"""What kind of tensor something is, and where its elements lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Span(NamedTuple):
    """The addresses from a tensor's first byte to just past its last."""

    device: str
    start: int
    end: int

    def contains(self, other: "Span") -> bool:
        return self.device == other.device and self.start <= other.start < other.end <= self.end


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that an address, a dtype and strides describe in full."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested)
    )


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why nothing can be restored into this tensor."""
    if torch.nn.parameter.is_lazy(tensor):
        return "has no shape yet (run one batch through the model first)"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return (
            f"is a {type(tensor).__name__}, which has no plain memory (use load_state_dict, or "
            "torch.distributed.checkpoint for a sharded model)"
        )
    if tensor.is_meta:
        return "is on the meta device, and has no memory (call model.to_empty(device=...) first)"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"is on {tensor.device}, and load_into writes only to the CPU and CUDA"
    if is_plain(tensor) and tensor.numel():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        if any(size > 1 and stride == 0 for size, stride in steps):
            return "is expanded, so its elements share memory (make it contiguous)"
    return None


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The permutation that makes a tensor contiguous, if it has no gaps."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(memory_order(tensor)).is_contiguous()


def span(tensor: torch.Tensor) -> Span:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    start = tensor.data_ptr()
    return Span(str(tensor.device), start, start + elements * tensor.element_size())


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same view of the same memory."""
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view


def overlapping(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The indexes of those whose spans meet another's."""
    found: set[int] = set()
    furthest, its_index = Span("", 0, 0), 0
    for here, index in sorted((span(t), index) for index, t in enumerate(tensors) if t.numel()):
        if here.device == furthest.device and here.start < furthest.end:
            found |= {index, its_index}
        if here.device != furthest.device or here.end > furthest.end:
            furthest, its_index = here, index
    return found
