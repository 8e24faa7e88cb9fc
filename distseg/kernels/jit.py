"""The decorators that compile kernels."""

from collections.abc import Callable
from typing import Any

from distseg.kernels.numba_compat import create_entry_point, create_inlined_function


def kernel[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile `function` on its first call. It must not allocate arrays: the caller passes outputs and buffers."""
    dispatcher: Callable[..., Result] = create_entry_point(function, unrolls_loops=True)
    return dispatcher


def vector_kernel[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Like `kernel`, for loops over wide `simd` vectors. Unrolling those would only slow compilation."""
    dispatcher: Callable[..., Result] = create_entry_point(function, unrolls_loops=False)
    return dispatcher


def inline_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` into each kernel that calls it. Python code must not call it."""
    dispatcher: Callable[..., Any] = create_inlined_function(function)
    return dispatcher
