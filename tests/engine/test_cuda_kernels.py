"""The real compiler's output for every kernel. No GPU is needed."""

import json
import os
import subprocess
import sys
from importlib import import_module

import pytest

ARCHITECTURES = {"sm_80": "uint32", "sm_90": "uint16"}  # Each one compiles the kernels for another dtype.


def compile_kernels():
    """Print the PTX of each kernel for each architecture, after assembling it into machine code."""
    kernels = import_module("distseg.engine.backends.cuda.kernels")
    compiler = import_module("numba_cuda_mlir.compiler")
    types = import_module("numba_cuda_mlir.types")
    assembly = {}
    for architecture, dtype in ARCHITECTURES.items():
        groups = {
            getattr(types, dtype)[:, :, ::1]: ["values", "boxes", "output_values"],
            types.int64[:, :, :, ::1]: ["statistics"],
            types.uint32[:, ::1]: ["weights", "masks", "output_weights"],
            types.int64[::1]: ["sizes", "block_counts", "run_counts", "run_offsets"],
            types.int64[:, ::1]: ["totals"],
            types.int64[:, :, ::1]: ["sums"],
            types.float64[:, ::1]: ["parameters"],
            types.boolean: ["is_weighted", "is_absolute"],
            types.int64: ["point_count"],
        }
        argument_types = {name: argument_type for argument_type, names in groups.items() for name in names}
        for name, kernel in vars(kernels).items():
            if hasattr(kernel, "py_func") and not kernel.targetoptions.get("device"):
                signature = tuple(argument_types[name] for name in kernel.py_func.__annotations__ if name != "return")
                dispatcher = kernels.cuda.jit(kernel.py_func, chip=architecture, annotations_as_signatures=False)
                assert compiler.compile_cubin(dispatcher, signature).startswith(b"\x7fELF")
                assembly[f"{name} {architecture}"] = dispatcher.inspect_ptx(signature)
    print(json.dumps(assembly))


@pytest.mark.skipif(sys.platform != "linux", reason="the test extra installs the compiler on Linux only")
def test_every_kernel_compiles_for_sm_80_and_sm_90():
    # The simulator is chosen when Numba is imported, so the compiler needs a process of its own.
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    output = subprocess.check_output([sys.executable, __file__], env=environment)
    assembly = json.loads(output)
    assert len(assembly) == 5 * len(ARCHITECTURES)
    for architecture in ARCHITECTURES:
        ptx = assembly[f"sum_clusters {architecture}"]
        assert f".target {architecture}" in ptx
        # An explicit rounding mode forbids fusing. Each of a lane's 8 points is squared at 2 call sites.
        assert ptx.count("mul.rn.f64") >= 16


if __name__ == "__main__":
    compile_kernels()
