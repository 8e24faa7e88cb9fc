"""Every use of an undocumented Numba interface.

`tests/kernels/test_numba_compat.py` checks each one, so a Numba release that changes them fails there.
"""

__lazy_modules__ = ["filelock"]

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import filelock
import llvmlite.binding as llvm
import numba
import numba.core.cgutils
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock

_cgutils: Any = numba.core.cgutils
# Callers allocate every array, so compiled code needs no reference counting (`_nrt`).
_COMMON_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_COMPILATION_TIMEOUT_SECONDS = 60  # How long a process waits for another one's compilation, before it starts its own.


def create_entry_point(function: Callable[..., Any], unrolls_loops: bool) -> Any:
    """Return a dispatcher that Python can call. It releases the GIL and caches its machine code on disk."""
    compiler = _KernelCompiler if unrolls_loops else _VectorKernelCompiler
    dispatcher: Any = numba.njit(nogil=True, pipeline_class=compiler, **_COMMON_OPTIONS)(function)
    # Numba raises RuntimeError if neither the package directory nor the home directory is writable.
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(function)
        dispatcher.compile = partial(dispatcher._cache.compile_once, dispatcher.compile, dispatcher.targetctx)
    return dispatcher


def create_inlined_function(function: Callable[..., Any]) -> Any:
    """Return a dispatcher that only compiled code can call."""
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, **_COMMON_OPTIONS}
    return numba.njit(pipeline_class=_KernelCompiler, **options)(function)


def get_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of `array[index]` for an intrinsic whose first arguments are `array` and the tuple `index`."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    components = zip(_cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    index = [context.cast(builder, value, value_type, numba.intp) for value, value_type in components]
    return _cgutils.get_item_pointer(context, builder, array_type, array, index)


def has_cpu_feature(context: Any, name: str) -> bool:
    """Return whether the compilation `context` targets a processor with the LLVM feature `name`."""
    _triple, _cpu_name, features = context.codegen().magic_tuple()
    return f"+{name}" in features.split(",")


class _KernelCompiler(Compiler):
    """Numba's compiler, with LLVM run once per kernel.

    Numba would optimise every function three times and generate its machine code, and then do so again in each
    function that inlines it. Its extra passes serve reference counting, which kernels do not use.
    """

    unrolls_loops = True

    def define_pipelines(self) -> Any:
        state = self.state
        library_class: Any = _InlinedLibrary if state.flags.forceinline else _KernelLibrary
        state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.unrolls_loops = self.unrolls_loops
        state.library.enable_object_caching()
        return super().define_pipelines()  # type: ignore[no-untyped-call, unused-ignore]


class _VectorKernelCompiler(_KernelCompiler):
    unrolls_loops = False


class _KernelLibrary(JITCodeLibrary):
    unrolls_loops: bool

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.slp_vectorization = False
        options.loop_unrolling = self.unrolls_loops
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _InlinedLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        """Keep the unoptimised code for callers to link, and exempt it from code generation."""
        self._shared_module = self._final_module.clone()
        for module, linkage in (self._shared_module, "linkonce_odr"), (self._final_module, "available_externally"):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class _KernelCache(FunctionCache):
    """Numba's disk cache, keyed on the modules that a kernel can inline and faster to load from."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)  # type: ignore[no-untyped-call, unused-ignore]
        # Numba hashes only the file that defines the kernel, and would miss a change in an inlined function.
        source_hashes = [_hash_source(path) for path in _list_source_files(function)]
        files_class: Any = _CacheFiles
        self._cache_file: Any = files_class(self._cache_path, self._impl.filename_base, source_hashes)

    def compile_once(self, compile_or_load: Callable[[Any], Any], target_context: Any, signature: Any) -> Any:
        """Call `compile_or_load`, so that of several processes with an empty cache one compiles and the rest load."""
        key = self._index_key(signature, target_context.codegen())  # type: ignore[no-untyped-call, unused-ignore]
        path = self._cache_file.get_path(key)
        with global_compiler_lock, ExitStack() as stack:
            if not path.exists():
                with suppress(OSError):  # The lock only saves work, so a timeout or a failure to lock is harmless.
                    stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), _COMPILATION_TIMEOUT_SECONDS))
            return compile_or_load(signature)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # The base class first imports Numba's whole library of implementations, and SciPy with it. Machine code
        # without reference counting needs none of that, and the compiler imports it itself after a cache miss.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)  # type: ignore[no-untyped-call, unused-ignore]


class _CacheFiles(IndexDataCacheFile):
    """Stores machine code under the hash of its sources, signature and processor.

    Numba numbers the files and lists them in an index, which it updates first and without a lock. A concurrent process
    could then load the code of another signature, or of the previous release.
    """

    def get_path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((self._version, self._source_stamp, key)).encode()).hexdigest()
        return Path(self._index_path).with_suffix(f".{digest[:32]}.nbc")

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self.get_path(key).name, data)  # type: ignore[no-untyped-call, unused-ignore]

    def load(self, key: Any) -> Any:
        path = self.get_path(key)
        return self._load_data(path.name) if path.exists() else None  # type: ignore[no-untyped-call, unused-ignore]


def _list_source_files(function: Callable[..., Any]) -> list[Path]:
    """List the shared kernels, the module of `function`, and the modules that it imports compiled functions from."""
    imported = [value.py_func for value in function.__globals__.values() if numba.extending.is_jitted(value)]
    return sorted({*_list_shared_files(), *(Path(source.__code__.co_filename) for source in [function, *imported])})


@cache
def _list_shared_files() -> list[Path]:
    return list(Path(__file__).parent.glob("*.py"))


@cache
def _hash_source(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
