"""Importing and calling `load_into`."""

import sys

import pytest
import torch
import vramp

from tests.helpers import ROOT, output_of, python
from tests.load_into.support import refuses, trained


def test_wrong_arguments(path):
    model, optimizer = trained(0)
    for arguments in ([], [model.state_dict()], [optimizer, model], [model, model]):
        with pytest.raises(TypeError):
            vramp.load_into(path, *arguments)
    refuses(path, "checkpoint", model, error=FileNotFoundError)
    torch.save([1], path)
    refuses(path, "holds a list", model)


def test_importing_vramp_does_not_import_torch():
    script = "import sys, vramp._patches; vramp.load_into; print('torch' in sys.modules)"
    assert output_of(*python(script)) == "False"


def test_the_example_runs():
    printed = output_of(sys.executable, ROOT / "examples/reload_checkpoint.py")
    assert printed.endswith("The weights are identical.")
