import pytest
from vramp import _native


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def read_directly(monkeypatch):
    """The size of each range that went through Rust."""
    sizes, read_ranges = [], _native.read_ranges

    def spy(paths, orders, *tuning):
        sizes.extend(order[2] for order in orders)
        read_ranges(paths, orders, *tuning)

    monkeypatch.setattr(_native, "read_ranges", spy)
    return sizes
