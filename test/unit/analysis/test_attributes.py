"""Typed attributes, against the enums that come with the bindings and against MLIR's own text."""

import dataclasses
import pickle

import pytest
from jaxlib.mlir.dialects import arith

from opt_fuse.dialects_ext import attributes, expr
from opt_fuse.dialects_ext.attributes import IntPredicate, Precision
from opt_fuse.dialects_ext.bindings import ir, new_context, tt
from opt_fuse.dialects_ext.builder import attribute
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.numerics.formats import F32, I1, I32
from opt_fuse.support.errors import InvalidProgram

K = Axis("k", 16)
X, N = expr.load(F32, 0, K.index), expr.load(I32, 1, K.index)


@pytest.mark.parametrize(
    ("ours", "theirs", "spellings"),
    [
        ("Precision", tt.InputPrecision, ""),
        ("IntPredicate", arith.CmpIPredicate, ""),
        ("FloatPredicate", arith.CmpFPredicate, "AlwaysFalse:FALSE AlwaysTrue:TRUE"),
        ("TritonRounding", tt.RoundingMode, "RTZ:TOWARDS_ZERO RTNE:NEAREST_EVEN"),
        (
            "ArithRounding",
            arith.RoundingMode,
            "to_nearest_even:NEAREST_EVEN downward:DOWN upward:UP toward_zero:TOWARDS_ZERO "
            "to_nearest_away:NEAREST_AWAY",
        ),
        ("PropagateNan", tt.PropagateNan, ""),
        ("Padding", tt.PaddingOption, "PAD_ZERO:ZERO PAD_NAN:NAN"),
        ("MemoryOrder", tt.MemSemantic, ""),
        ("DescriptorReduction", tt.DescriptorReduceKind, ""),
        (
            "AtomicKind",
            tt.RMWOp,
            "AND:ANDI OR:ORI XOR:XORI ADD:ADDI FADD:ADDF MAX:MAXSI MIN:MINSI UMAX:MAXUI UMIN:MINUI "
            "XCHG:EXCHANGE",
        ),
        (
            "ScaledElement",
            tt.ScaleDotElemType,
            "E4M3:f8E4M3FN E5M2:f8E5M2 E2M3:f6E2M3FN E3M2:f6E3M2FN E2M1:f4E2M1FN BF16:bf16 "
            "FP16:f16",
        ),
    ],
)
def test_an_enum_has_the_numbers_of_the_bindings(ours, theirs, spellings):
    renamed = dict(pair.split(":") for pair in spellings.split())
    expected = {renamed.get(each.name, each.name.upper()): each.value for each in theirs}
    assert {each.name: each.value for each in getattr(attributes, ours)} == expected


def test_text_and_typed_values_give_the_same_node():
    less = expr.op("arith.cmpi", [N, N], I1, (("predicate", "2 : i64"),))
    assert less is expr.op("arith.cmpi", [N, N], I1, {"predicate": IntPredicate.SLT})
    assert less.attributes.typed["predicate"] is IntPredicate.SLT
    assert expr.op("tt.extern_elementwise", [X], F32, (("symbol", '"f"'),)).symbol == "f"
    cut = expr.dot(X, X, K, F32, (("inputPrecision", "0 : i32"),))
    assert cut is expr.dot(X, X, K, F32, {"inputPrecision": Precision.TF32})
    assert cut.is_tf32
    assert not expr.dot(X, X, K, F32).is_tf32


@pytest.mark.parametrize(
    "text", ["true", "-3 : i32", "8589934592 : i64", "7 : i8", r'"a\0A\22"', "unit", "[1, 2]"]
)
def test_an_attribute_is_written_as_it_was_read(text):
    held = expr.op("math.exp", [X], F32, (("any", text),)).attributes
    with new_context(), ir.Location.unknown():
        assert attribute(pickle.loads(pickle.dumps(held)).typed["any"]) == ir.Attribute.parse(text)


def test_a_plugin_still_reads_and_writes_pairs_of_text():
    less = expr.op("arith.cmpi", [N, N], I1, {"predicate": IntPredicate.SLT})
    assert less.attributes == (("predicate", "2 : i64"),)
    assert dict(less.attributes) == {"predicate": "2 : i64"}
    assert expr.op("math.exp", [X]).attributes == ()
    more = dataclasses.replace(less, attributes=(("predicate", "4 : i64"),))
    assert more is expr.op("arith.cmpi", [N, N], I1, {"predicate": IntPredicate.SGT})
    assert more.attributes.typed == {"predicate": IntPredicate.SGT}


def test_a_number_outside_its_enum_is_refused():
    with pytest.raises(InvalidProgram, match="unknown inputPrecision: 9"):
        expr.dot(X, X, K, F32, {"inputPrecision": 9})
