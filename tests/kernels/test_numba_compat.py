"""These tests fail if a Numba release changes an undocumented interface that the kernels use."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numba.core.errors import TypingError

from distseg.kernels.jit import kernel

INLINED_MODULE = """
from distseg.kernels.jit import inline_kernel

@inline_kernel
def get_value():
    return {}
"""
KERNEL_MODULE = """
from distseg.kernels.jit import kernel
from inlined_module import get_value

@kernel
def store_value(array):
    array[0] = get_value()
"""
SCRIPT = """
import sys, numpy
from kernel_module import store_value
store_value(array := numpy.zeros(1, int))
print(array[0], sum(store_value.stats.cache_hits.values()), "numba.np.linalg" in sys.modules)
"""


def test_kernel_cache_loads_without_the_compiler_and_notices_a_changed_inlined_function():
    def run_script():
        return subprocess.check_output([sys.executable, "-B", "-c", SCRIPT], text=True).split()

    Path("kernel_module.py").write_text(KERNEL_MODULE)
    Path("inlined_module.py").write_text(INLINED_MODULE.format(1))
    assert run_script() == ["1", "0", "True"]
    assert run_script() == ["1", "1", "False"]
    Path("inlined_module.py").write_text(INLINED_MODULE.format(2))
    assert run_script() == ["2", "0", "True"]


def test_concurrent_processes_compile_each_signature_once_and_load_its_own_code():
    Path("kernel_module.py").write_text(KERNEL_MODULE)
    Path("inlined_module.py").write_text(INLINED_MODULE.format(1.5))
    commands = [[sys.executable, "-B", "-c", SCRIPT.replace("int))", f"{name}))")] for name in ["int", "float"] * 2]
    with ThreadPoolExecutor(len(commands)) as executor:
        outputs = executor.map(partial(subprocess.check_output, text=True), commands)
    assert sorted(output.split()[:2] for output in outputs) == [["1", "0"], ["1", "1"], ["1.5", "0"], ["1.5", "1"]]


def test_kernel_cannot_allocate_because_reference_counting_is_disabled():
    @kernel
    def allocate_array():
        return np.zeros(3)

    with pytest.raises(TypingError, match="Only accept returning of array passed into the function"):
        allocate_array()
