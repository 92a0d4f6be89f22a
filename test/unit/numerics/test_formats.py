"""The table of number formats, against the libraries that have the same types."""

import pickle

import ml_dtypes
import pytest
import torch
from triton.runtime.jit import mangle_type

import opt_fuse
from opt_fuse.dialects_ext.bindings import new_context
from opt_fuse.dialects_ext.numerics.formats import ALL_FORMATS, E2M1_PAIR, FORMATS, format_named
from opt_fuse.support.errors import InvalidProgram

PACKED = ["i4", "ui4", "f4E2M1FN", "f6E2M3FN", "f6E3M2FN"]


@pytest.mark.parametrize("row", [it for it in ALL_FORMATS.values() if it is not E2M1_PAIR], ids=str)
def test_a_row_agrees_with_mlir_numpy_and_triton(row):
    with new_context():
        assert row.type.width == row.bits
    assert row.numpy.name == row.torch_name
    if row.is_float:
        assert ml_dtypes.finfo(row.numpy).nmant == row.mantissa_bits
    elif row.bits > 1:
        assert (ml_dtypes.iinfo(row.numpy).min < 0) == row.is_signed
    if row.triton_name and row.bits > 1:
        tensor = torch.empty(1, dtype=getattr(torch, row.torch_name))
        assert mangle_type(tensor) == f"*{row.triton_name}"
    assert pickle.loads(pickle.dumps(row)) is row


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_format_stays_out_of_code_that_counts_bytes(name):
    assert name not in FORMATS
    with pytest.raises(InvalidProgram, match="not a whole number of bytes"):
        format_named(name, packed=True).bytes  # noqa: B018
    with pytest.raises(InvalidProgram, match="unsupported element type"):
        format_named(ALL_FORMATS[name].torch_name)
    with pytest.raises(InvalidProgram, match=f"unsupported element type '{name}'"):
        opt_fuse.parse(f"func.func @main(%a: memref<8x{name}>) {{ return }}")
