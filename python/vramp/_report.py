"""`vramp.report()`: a GPU's ledger, its live memory by role, and what would free the most."""

import html
import json
import sys
import textwrap
from dataclasses import asdict, dataclass
from typing import Any

import torch

from vramp import _native, _roles

_LARGEST = 8
_REMEDIES = 3


@dataclass
class Remedy:
    bytes: int
    action: str


@dataclass(repr=False)
class Report:
    """One GPU at one moment. It holds no tensors."""

    device: int
    ledger: dict[str, Any]
    roles: dict[str, int]
    largest: list[_roles.Block]
    remedies: list[Remedy]
    _ledger_text: str

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with every size in bytes."""
        return {key: value for key, value in asdict(self).items() if not key.startswith("_")}

    def __repr__(self) -> str:
        return f"GPU {self.device}\n{self._ledger_text}\n\n{self.without_ledger()}"

    def _repr_html_(self) -> str:
        entries = [(entry["bytes"], entry["label"]) for entry in self.ledger["entries"]]
        ledger = (f"GPU {self.device}", [*entries, (self.ledger["capacity_bytes"], "the card")])
        cells = '<tr><td style="text-align:right">{}</td><td style="text-align:left">{}</td></tr>'
        return "".join(
            f"<p><b>{title}</b></p><table>"
            + "".join(cells.format(_native.format_size(n), html.escape(text)) for n, text in rows)
            + "</table>"
            for title, rows in [ledger, *self._sections()]
        )

    def without_ledger(self) -> str:
        def line(size: int, text: str) -> str:
            lead = f"{_native.format_size(size):>13}  "
            indents = {"initial_indent": lead, "subsequent_indent": " " * len(lead)}
            return textwrap.fill(_native.printable(text), 100, **indents)  # type: ignore[arg-type]

        return "\n\n".join(
            "\n".join([title, *(line(*row) for row in rows)]) for title, rows in self._sections()
        )

    def _sections(self) -> list[tuple[str, list[tuple[int, str]]]]:
        def describe(block: _roles.Block) -> str:
            form = f", {block.dtype} {list(block.shape)}" if block.shape is not None else ""
            return f"{block.name or 'unnamed'}{form} ({block.role})"

        sections = {
            "Live memory by role": [(size, role) for role, size in self.roles.items()],
            "Largest tensors": [(block.bytes, describe(block)) for block in self.largest],
            "What would free the most, roughly": [(r.bytes, r.action) for r in self.remedies],
        }
        return [(title, rows) for title, rows in sections.items() if rows]


def build(device: int | None) -> Report:
    ledgers = {index: rest for index, *rest in _native.ledgers()}
    if device is None and ledgers:
        device = torch.cuda.current_device()
    if device is None or device not in ledgers:
        raise RuntimeError(
            "vramp has no memory on that GPU. Use `vramp run` or vramp.install(), and then the GPU."
        )
    ledger, text = json.loads(ledgers[device][0]), ledgers[device][1]
    blocks = _roles.live_blocks(device)
    roles = {role: sum(b.bytes for b in blocks if b.role == role) for role in _roles.ROLES}
    largest = sorted(blocks, key=lambda block: -block.bytes)[:_LARGEST]
    return Report(device, ledger, roles, largest, _remedies(ledger, roles, blocks), text)


def _remedies(
    ledger: dict[str, Any], roles: dict[str, int], blocks: list[_roles.Block]
) -> list[Remedy]:
    def part(name: str) -> int:
        return sum(entry["bytes"] for entry in ledger["entries"] if entry["part"] == name)

    def in_float32(*wanted: str) -> int:
        return sum(b.bytes for b in blocks if b.role in wanted and b.dtype == "float32")

    state = roles["optimizer state"]
    remedies = [
        Remedy(
            roles["activations"] // 2,
            "Halve the batch size, and accumulate gradients over two steps. Activation "
            "checkpointing frees more still.",
        ),
        Remedy(
            in_float32("optimizer state") * 3 // 4 + (state - in_float32("optimizer state")) // 2,
            "Use an 8-bit optimizer, such as torchao's or bitsandbytes' AdamW8bit.",
        ),
        Remedy(in_float32("parameters", "gradients") // 2, "Keep the model in bfloat16."),
        Remedy(
            roles["other"],
            "Delete the tensors under `other` that you no longer need, or move them to the CPU.",
        ),
        Remedy(part("process"), "Use a GPU that other processes leave alone."),
        Remedy(part("private_pools"), "Capture fewer CUDA graphs, or let them share a pool."),
    ]
    worthwhile = [remedy for remedy in remedies if remedy.bytes > sum(roles.values()) // 100]
    return sorted(worthwhile, key=lambda remedy: -remedy.bytes)[:_REMEDIES]


def print_post_mortem() -> None:
    """After an out-of-memory error has ended the program. Its message already had the ledger."""
    for device, _, _ in _native.ledgers():
        if torch.cuda.memory_stats(device)["num_ooms"]:
            text = build(device).without_ledger()
            print(f"\nvramp: GPU {device}, when the program ended\n\n{text}\n", file=sys.stderr)
