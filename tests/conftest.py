import pytest
import torch

from tests import fake_cuda


def pytest_collection_modifyitems(items):
    # Counting devices goes through NVML, and so leaves CUDA unstarted.
    if torch.cuda.device_count() == 0:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="this machine has no NVIDIA GPU"))


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    return fake_cuda.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def simulated(fake_driver, tmp_path):
    """Variables under which a process sees one simulated GPU of 512 MiB, and no real one."""
    (tmp_path / "gpus").mkdir()
    return fake_driver | {"FAKE_CUDA_DIR": tmp_path / "gpus", "CUDA_VISIBLE_DEVICES": None}
