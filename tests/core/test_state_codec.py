import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from distseg.core.progress import Status
from distseg.core.state_codec import NAMED_TUPLE, decode_state, encode_state

SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()) | st.binary()
)
VALUES = st.recursive(
    SCALARS,
    lambda items: st.lists(items) | st.tuples(items, items) | st.dictionaries(st.just("key"), items),
    max_leaves=8,
)


@given(VALUES)
def test_decode_state_inverts_encode_state(value):
    assert repr(decode_state(encode_state(value))) == repr(value)


@given(npst.arrays(npst.integer_dtypes() | npst.floating_dtypes(), npst.array_shapes(min_dims=0, min_side=0)))
def test_arrays_keep_their_bytes_and_are_writable(array):
    decoded = decode_state(encode_state(array.T))
    assert (decoded.dtype, decoded.shape, decoded.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())
    assert decoded.flags.writeable


def test_named_tuples_and_arrays_of_large_integers_keep_their_types():
    decoded = decode_state(encode_state(Status("a", np.array([[2**100, -(2**64)]], object))))
    assert isinstance(decoded, Status)
    assert decoded.done.tolist() == [[2**100, -(2**64)]]


@pytest.mark.parametrize(
    "name", [("os", "system"), ("distseg.core.progress", "create_progress_counter"), ("none", "A")]
)
def test_decode_state_calls_nothing_but_named_tuples_of_distseg(name):
    with pytest.raises(ValueError, match="damaged"):
        decode_state(msgspec.msgpack.encode(msgspec.msgpack.Ext(NAMED_TUPLE, encode_state([*name, "true"]))))
