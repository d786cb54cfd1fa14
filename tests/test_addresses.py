"""Results that a job keeps must not use up the addresses that its large tensors need."""

from tests.helpers import MIB, VRAMP, output_of, python

PRELUDE = """
    import torch
    assert torch.cuda.get_allocator_backend() == "vramp"

    def block(size):
        return torch.empty(int(size), dtype=torch.uint8, device="cuda")
"""


def test_a_growing_temporary_with_kept_results(simulated):
    script = """
    results = []
    for step in range(60):
        temporary = block((100 + 2.3 * step) * 2**20)
        results.append(block(2 * 2**20))
        del temporary
    print(torch.cuda.memory_allocated())
    """
    assert int(output_of(*VRAMP, "run", *python(PRELUDE + script), env=simulated)) == 120 * MIB


def test_evaluation_in_order_of_length_on_a_card_of_8_gib(simulated):
    script = """
    results = []
    for length in range(800, 2049):
        logits = block(8 * length * 50257 * 4)
        results.append(block(1.5 * 2**20))
        del logits
    print(length, torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated())
    """
    env = simulated | {"FAKE_CUDA_PAGES": 4096}
    length, held = output_of(*VRAMP, "run", *python(PRELUDE + script), env=env).split()
    assert length == "2048"
    assert float(held) < 1.01
