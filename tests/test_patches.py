"""Each attribute of torch that vramp replaces has its effect, on the simulated driver.

The check of other versions of torch runs this file, so it needs no kernels.
"""

import sysconfig

import pytest
from vramp import _activation, _shim

from tests.helpers import VRAMP, output_of, python

PRELUDE = """
        import torch, vramp
        from vramp import _native
        MIB = 1 << 20
        def empty(mib):
            return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
        def pins(use):
            "Whether a tensor that `use` has seen stays put when a larger one needs the card."
            tensor = empty(100).copy_(torch.ones(100 * MIB, dtype=torch.uint8))
            use(tensor)
            address = _native.peek(tensor)
            empty(440)
            return _native.peek(tensor) == address
"""

EXTENSION = """
#include <Python.h>
static PyObject* look(PyObject*, PyObject*) { Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"look", look, METH_O}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "foreign", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_foreign() { return PyModule_Create(&definition); }
"""


@pytest.fixture
def prints(simulated):
    def prints(script, *options, **more):
        command = [*VRAMP, "run", *options, *python(PRELUDE + script)]
        return output_of(*command, env=simulated | {"VRAMP_HEADROOM": "16M"}, **more)

    return prints


def test_torch_load_gives_advice_and_a_batch_ends_a_step(prints, tmp_path):
    script = """
        kept = empty(100), empty(350)
        torch.save(kept[0], "saved.pt")
        try:
            torch.load("saved.pt")
        except torch.OutOfMemoryError as error:
            print("vramp.load_into(path" in str(error))
        steps = []
        _native.end_step = steps.append
        for _ in torch.utils.data.DataLoader(range(3)):
            pass
        print(steps)
    """
    printed = prints(script, "--record", tmp_path / "recordings", cwd=tmp_path)
    assert printed.splitlines() == ["True", str(["loader"] * 3)]


def test_a_reservation_counts_as_free_and_is_told_before_a_context_opens(prints):
    script = """
        told, ask = [], _native.quota_status
        _native.quota_status = lambda gpu: told.append(gpu) or ask(gpu)
        torch.cuda.set_device(0)
        print(set(told), torch.cuda.mem_get_info()[0] > 380 * MIB)
    """
    assert prints(script, "--reserve", "400M") == "{0} True"


def test_an_address_that_may_be_kept_pins_its_tensor_and_one_that_is_compared_does_not(prints):
    script = """
        import copy, io
        from torch.utils.dlpack import to_dlpack
        assert pins(lambda tensor: tensor.data_ptr())
        assert pins(lambda tensor: tensor.untyped_storage().data_ptr())
        assert pins(lambda tensor: getattr(tensor, "const_data_ptr", tensor.data_ptr)())
        assert pins(lambda tensor: tensor.__cuda_array_interface__)
        assert pins(lambda tensor: tensor.__dlpack__(stream=-1))
        assert pins(to_dlpack) and pins(torch.to_dlpack)
        assert not pins(lambda tensor: None)
        assert not pins(copy.deepcopy)
        assert not pins(lambda tensor: torch.save(tensor, io.BytesIO()))
        print([name for name in dir(torch.Tensor) if "exchange_api" in name])
    """
    assert prints(script, "--spill", "1G") == "[]"


def test_an_extension_pins_what_it_sees_and_loading_a_library_hooks_new_operators(prints, tmp_path):
    source, library = tmp_path / "foreign.cpp", tmp_path / "foreign.so"
    source.write_text(EXTENSION)
    compiler, *arguments = _shim.compile_command(_activation.installed_torch(), source, library)
    output_of(compiler, "-Wl,--no-as-needed", f"-I{sysconfig.get_path('include')}", *arguments)
    script = """
        import importlib
        # Of the operators that Python defines, collectives are hooked.
        operators = torch.library.Library("my_c10d", "DEF")
        def hooks(load, name):
            operators.define(f"{name}(Tensor x) -> Tensor")
            is_hooked = torch._C._dispatch_has_kernel_for_dispatch_key
            before = is_hooked(f"my_c10d::{name}", "BackendSelect")
            load()
            return not before and is_hooked(f"my_c10d::{name}", "BackendSelect")
        print(hooks(lambda: importlib.import_module("foreign"), "first"))
        print(hooks(lambda: torch.ops.load_library("foreign.so"), "second"))
        print(pins(importlib.import_module("foreign").look))
    """
    assert prints(script, "--spill", "1G", cwd=tmp_path).split() == ["True"] * 3


def test_tritons_and_inductors_launches_hold_their_tensors_only_while_they_run(prints):
    script = """
        import types
        from triton.runtime.jit import JITFunction
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        assert {"custom_kernel", "triton_meta"} <= set(CachingAutotuner.__init__.__code__.co_names)

        def launch(kernel, tensor):
            address = tensor.data_ptr()
            empty(440)
            print(_native.peek(tensor) == address)
        signature = {"in_ptr0": "*u8", "out_ptr0": "*u8"}
        kernel = types.SimpleNamespace(custom_kernel=False, triton_meta={"signature": signature})
        for run in (JITFunction.run, CachingAutotuner.run):
            # No kernel can be compiled for this GPU, so `launch` takes the wrapped method's place.
            run.__closure__[run.__code__.co_freevars.index("run")].cell_contents = launch
            print(pins(lambda tensor: run(kernel, tensor)))
        print(kernel._vramp_reads)
    """
    assert prints(script, "--spill", "1G").split() == ["True", "False", "True", "False", "[0]"]


def test_an_optimizer_takes_its_tensors_in_parts_once_the_card_is_full(prints):
    script = """
        def parts(tensors):
            groups = torch.optim.Optimizer._group_tensors_by_device_and_dtype([tensors])
            lists = [part for (part,), _ in groups.values()]
            assert [id(tensor) for part in lists for tensor in part] == [*map(id, tensors)]
            return len(lists)
        tensors = [empty(20).view(torch.float32) for _ in range(5)]
        print(parts(tensors))
        pins(lambda tensor: None)
        print(parts(tensors))
    """
    assert prints(script, "--spill", "1G").split() == ["1", "5"]
