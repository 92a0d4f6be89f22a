"""Tensors of indices, whose values the generator knows."""

import random

from fuzzer.indexing import Span, every_element, load, store
from fuzzer.source import Kernel


def drawn(program, label):
    return random.Random(program.choices.pick(f"{label}.draw", *range(1000)))


def ids_of(program, label, values, dtypes=("int32", "int32", "int64")):
    """A column of these. An earlier kernel may compute it."""
    choices = program.choices
    ids = program.input(label, (len(values), 1), choices.pick(f"{label}.type", *dtypes), "rows")
    is_computed = choices.chance(f"{label}.computed", 6)
    program.inputs.append(f"{ids.name}[:, 0] = torch.tensor({values}) + {int(is_computed)}")
    program.indices.append(ids)
    if not is_computed:
        return ids
    kernel, made = Kernel(program, f"{label}_map"), program.allocate(label, ids.shape, ids.dtype)
    with every_element(kernel, ids.shape, ("mask",)) as (row, column):
        store(kernel, made, row, column, f"{load(kernel, ids, row, column, 0)} - 1")
    kernel.launch()
    return made


def loaded(kernel, ids, at, size, may_stray):
    """The rows that `ids` names at a span. With `may_stray` some are -1, or `size`."""
    row = load(kernel, ids, Span(at.index, at.mask), None, 0)
    if kernel.chance("widen", 3):
        row = kernel.let("row", f"{row}.to(tl.int64)")
    elif ids.dtype == "int64" and kernel.chance("packed", 3):  # As the low half of a sort key.
        row = kernel.let("row", f"({row} + (5 << 32)).to(tl.int32)")
    if not may_stray:
        return Span(row, at.mask)
    limit = kernel.number("size", size)
    inside = f"({row} >= 0) & ({row} < {limit})" + f" & ({at.mask})" * bool(at.mask)
    clamped = f"tl.minimum(tl.maximum({row}, 0), {limit} - 1)"
    safe = kernel.pick("stray", "", "", clamped, f"tl.where({inside}, {row}, 0)")
    return Span(row, inside, safe)
