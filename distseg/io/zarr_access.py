"""Reads a local Zarr array in the calling thread. This relies on Zarr decoding through `loop.run_in_executor`.

By default Zarr copies every chunk on one event loop for the whole process, and decodes on threads of its own. That
stops scaling at about two cores, and uses more cores than the run was given. Its `FusedCodecPipeline` has the latter
fault too, since only a process-wide setting limits its threads.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zarr
from zarr.storage import LocalStore


def get_ome_attributes(node: Any) -> Any:
    """Return the OME-NGFF metadata of a group. From version 0.5 it is under the key `ome`."""
    return node.attrs.get("ome", node.attrs)


class _InlineEventLoop(asyncio.SelectorEventLoop):
    """Runs in its own thread the functions that other loops hand to an executor."""

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        future = self.create_future()
        future.set_result(func(*args))
        return future

    def __del__(self) -> None:
        self.close()  # The loop is collected when its thread ends.


@dataclass(frozen=True)
class SynchronousArray:
    """Supports the indexing of `array`."""

    array: zarr.Array[Any]

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.array.chunks

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def __getitem__(self, index: Any) -> Any:
        return _run_inline(self.array.async_array.getitem(index)) if self._can_run_inline() else self.array[index]

    def _can_run_inline(self) -> bool:
        """Return False for a remote store, which is bound to Zarr's loop, and in a thread that already runs a loop."""
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return False
        return isinstance(self.array.store, LocalStore)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.loop = _InlineEventLoop()


_thread_state = _ThreadState()


def _run_inline(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return _thread_state.loop.run_until_complete(coroutine)
    except BaseException:
        # The tasks of the other chunks remain after one has failed.
        if pending := asyncio.all_tasks(_thread_state.loop):
            for task in pending:
                task.cancel()
            _thread_state.loop.run_until_complete(asyncio.gather(*pending, return_exceptions=True))
        raise
