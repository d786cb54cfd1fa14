import gc

import pytest
import torch

from tests.gpu.support import UNDER_VRAMP


def pytest_collection_modifyitems(items):
    # The longest go first, so that parallel workers end together.
    slow = ("test_spill.py", "test_stress.py", "test_frameworks.py")
    items.sort(key=lambda item: item.path.name not in slow)


@pytest.fixture(autouse=True)
def clean_allocator():
    assert torch.cuda.get_allocator_backend() == ("vramp" if UNDER_VRAMP else "native")
    torch.cuda.init()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.synchronize()
