"""The binary form of the intermediate results that a checkpoint holds. Decoding it runs no code."""

import os
import sys
from typing import Any

import numpy as np
lazy import msgspec

# MessagePack extension codes. The payload of each is the encoded list of its fields.
ARRAY, OBJECT_ARRAY, DTYPE, LARGE_INTEGER, TEXT, TUPLE, NAMED_TUPLE = range(7)


def encode_state(state: Any) -> bytes:
    """Encode JSON's types, bytes, integers of any size, arrays, dtypes, tuples and the named tuples of distseg.

    A NumPy scalar is decoded as a Python number, and a path as a string.
    """
    return msgspec.msgpack.encode(_convert_value(state))


def decode_state(data: bytes | memoryview) -> Any:
    """Invert `encode_state`. Raise `ValueError` if `data` is damaged."""
    try:
        return msgspec.msgpack.decode(data, ext_hook=_decode_extension)
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise ValueError(f"the state is damaged: {error}") from None


def _convert_value(value: Any) -> Any:
    match value:
        case np.ndarray() if value.dtype == object:
            return _create_extension(OBJECT_ARRAY, value.shape, value.reshape(-1).tolist())
        case np.ndarray():
            return _create_extension(ARRAY, value.shape, value.dtype.str, value.tobytes())
        case np.dtype():
            return _create_extension(DTYPE, value.str)
        case np.generic():
            return value.item()
        case int() if value.bit_length() > 63:
            return _create_extension(LARGE_INTEGER, hex(value))
        case tuple() if hasattr(value, "_fields"):
            return _create_extension(NAMED_TUPLE, type(value).__module__, type(value).__name__, *value)
        case tuple():
            return _create_extension(TUPLE, *value)
        case list():
            return list(map(_convert_value, value))
        case dict():
            return {key: _convert_value(item) for key, item in value.items()}
        case os.PathLike():
            return _convert_value(os.fspath(value))
        case str() if not value.isascii():
            # A file name that is not UTF-8 holds surrogates, which MessagePack's strings cannot.
            return _create_extension(TEXT, value.encode(errors="surrogatepass"))
    return value


def _create_extension(code: int, *fields: Any) -> Any:
    return msgspec.msgpack.Ext(code, encode_state(list(fields)))


def _decode_extension(code: int, data: memoryview) -> Any:
    fields = decode_state(data)
    if code == ARRAY:
        return np.frombuffer(fields[2], fields[1]).reshape(fields[0]).copy()
    if code == OBJECT_ARRAY:
        return np.array(fields[1], object).reshape(fields[0])
    if code == DTYPE:
        return np.dtype(fields[0])
    if code == LARGE_INTEGER:
        return int(fields[0], 16)
    if code == TEXT:
        return bytes(fields[0]).decode(errors="surrogatepass")
    if code == TUPLE:
        return tuple(fields)
    module_name, class_name, *items = fields
    tuple_type = vars(sys.modules[module_name])[class_name]
    if not (module_name.startswith("distseg.") and issubclass(tuple_type, tuple) and hasattr(tuple_type, "_make")):
        raise TypeError(f"{module_name}.{class_name} is not a named tuple of distseg")
    return tuple_type._make(items)
