import pytest
import torch


def pytest_collection_modifyitems(items):
    # Counting devices goes through NVML, and so leaves CUDA unstarted.
    if torch.cuda.device_count() == 0:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="this machine has no NVIDIA GPU"))
