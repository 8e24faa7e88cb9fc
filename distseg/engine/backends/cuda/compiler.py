"""The kernel compiler: Numba-CUDA-MLIR or, with NUMBA_ENABLE_CUDASIM=1, the simulator that Numba includes.

The simulator has no warp-level operations, so a warp has one lane there and those operations are trivial.
"""

import importlib
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distseg.engine.backends.cuda.gpu import IS_SIMULATED

cuda: Any = importlib.import_module("numba.cuda" if IS_SIMULATED else "numba_cuda_mlir.cuda")

WARP_SIZE = 1 if IS_SIMULATED else 32
ALL_LANES = 2**32 - 1
# The annotations describe the arguments to readers. The compiler infers the types from each call.
_OPTIONS = {} if IS_SIMULATED else {"annotations_as_signatures": False}


def cuda_kernel(function: Callable[..., None]) -> Any:
    """Compile `function` on its first launch, and cache its machine code on disk."""
    dispatcher = cuda.jit(function, **_OPTIONS)
    if not IS_SIMULATED:
        # The compiler raises RuntimeError if neither the package directory nor the home directory is writable.
        with suppress(RuntimeError):
            dispatcher.enable_caching()
    return dispatcher


def device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` into each kernel that calls it."""
    dispatcher: Callable[..., Any] = cuda.jit(function, device=True, inline="always", **_OPTIONS)
    return dispatcher


def _collect_votes(is_set: bool) -> Any:
    """Return a mask with one bit for each lane of the warp, which is set if the lane's `is_set` is true."""
    return cuda.ballot_sync(ALL_LANES, is_set)


collect_votes: Callable[[Any], Any] = int if IS_SIMULATED else device_function(_collect_votes)
# Unlike `*`, this product is never fused with a following addition.
multiply_unfused = operator.mul if IS_SIMULATED else cuda.libdevice.dmul_rn
