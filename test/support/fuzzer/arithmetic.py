"""Random elementwise arithmetic."""

from fuzzer.indexing import load
from fuzzer.source import FLOATS, triton_type

_UNARY = {
    "scale": "{x} * {number}",
    "shift": "{x} + {number}",
    "divide": "{x} / {number}",
    "relu": "tl.maximum({x}, 0.0)",
    "leaky": "tl.where({x} > 0, {x}, {x} * 0.125)",
    "clamp": "tl.clamp({x}.to(tl.float32), -3.0, 3.0)",
    "keep-nan": "tl.minimum({x}, 5.0, propagate_nan=tl.PropagateNan.ALL)",
    "abs": "tl.abs({x})",
    "negate": "-{x}",
    "silu": "{x} * tl.sigmoid({x}.to(tl.float32))",
    "gelu": "0.5 * {x} * (1 + tl.erf({x}.to(tl.float32) * 0.70710678))",
    "round-bf16": "{x}.to(tl.bfloat16)",
    "round-f16": "{x}.to(tl.float16)",
    "triangle": "tl.where({column} <= {row} + 7, {x}, 0.0)",
}
_ILL_CONDITIONED = {
    "cancel": "({x} + 256.0).to(tl.bfloat16) - 256.0",
    "floor": "tl.floor({x}.to(tl.float32))",
    "root": "tl.sqrt(tl.abs({x}.to(tl.float32)))",
    "tanh": "libdevice.tanh({x}.to(tl.float32))",
    "reciprocal": "1.0 / (tl.abs({x}) + 0.25)",
    "mantissa": "({x}.to(tl.float16).to(tl.int16, bitcast=True) & -8).to(tl.float16, bitcast=True)",
    "toward-zero": "{x}.to(tl.float32).to(tl.float16, fp_downcast_rounding='rtz')",
    "round-fp8": "{x}.to(tl.float32).to(tl.float8e4nv)",
    "wrap-int8": "tl.clamp({x}.to(tl.float32) * 40, -1e4, 1e4).to(tl.int32).to(tl.int8) * 3 // 16",
}
"""Ops that magnify a small difference, so they never follow a sum that may be reordered."""
_POSITIONS = {
    "negative-quotient": "({column} - 5) // 3 % 5",
    "negative-remainder": "({column} - {row} - 7) % 4",
    "overflow": "({row}.to(tl.int32) * 1103515245 + {column}.to(tl.int32) * 71234567) >> 29",
    "narrow": "({column} * 7).to(tl.int8) >> 5",
    "unsigned": "({column} - 3).to(tl.uint32) % 5",
    "bits": "({column} ^ {row}) & 3",
    "program": "tl.program_id(0) % 3",
    "least": "tl.minimum({row}, {column}) % 4",
}
"""Integers made of an element's position, to be added to it."""
_BINARY = {
    "add": "{x} + {y}",
    "multiply": "{x} * {y}",
    "subtract": "{y} - {x}",
    "maximum": "tl.maximum({x}, {y})",
    "quotient": "{x} / (tl.abs({y}) + 1)",
    "fma": "tl.fma({x}.to(tl.float32), {y}.to(tl.float32), {y}.to(tl.float32))",
}
_NEVER_ADD = ("scale", "divide", "relu", "leaky", "clamp", "keep-nan", "abs", "multiply", "maximum")


def arithmetic(kernel, x, shape, row, column, earlier=(), least=1):
    """Apply a few random elementwise ops to the block named `x`."""
    program, compute = kernel.program, kernel.pick("compute", "float32", *FLOATS)
    x = kernel.let("x", f"{x}.to({triton_type(compute)})")
    for step in range(kernel.pick("ops", *range(least, least + 3))):
        steady = all(kernel.sums) and not any(buffer.reordered for buffer in kernel.reads)
        forms = _UNARY | _BINARY | (_ILL_CONDITIONED if steady else {})
        name = kernel.pick(f"op{step}", *forms, *_BINARY)
        kernel.adds_floats |= name not in _NEVER_ADD and not name.startswith("round")
        fields = {"x": x, "row": row.index, "column": column.index}
        if "{number}" in forms[name]:
            fields["number"] = kernel.number("factor", kernel.pick(f"number{step}", 3.0, 0.1, -1.7))
        if name in _BINARY:
            kind = kernel.pick(f"operand{step}", "columns", "rows", "matrix", "scalar", "earlier")
            has_rows, has_columns = (
                kind not in ("columns", "scalar"),
                kind not in ("rows", "scalar"),
            )
            same = [matrix for matrix in earlier if matrix.shape == shape and kind == "earlier"]
            other = same[0] if same else program.input(
                f"{kernel.label}{step}",
                (shape[0] if has_rows else 1, shape[1] if has_columns else 1),
                kernel.pick(f"type{step}", *FLOATS),
            )  # fmt: skip
            y = load(kernel, other, row if has_rows else None, column if has_columns else None)
            fields["y"] = f"{y}.to({triton_type(compute)})"
        x = kernel.let("x", f"({forms[name].format(**fields)}).to({triton_type(compute)})")
    if position := kernel.quirk("position", *_POSITIONS):
        kernel.adds_floats = True
        number = _POSITIONS[position].format(row=row.index, column=column.index)
        x = kernel.let("x", f"{x} + ({number}).to(tl.float32)")
    return x
