"""Random runs of torch operators on a few matrices, with views, repeats and writes in place."""

from fuzzer.mixed.statements import run
from fuzzer.source import FLOATS

# `x` is the latest matrix, and `y` broadcasts against it. `n` is a number, and `t` a float type.
_STEADY = (
    *("{x} * {n}", "{x} + {y}", "{x} * {y}", "{x} / {n}", "{x}.to({t})", "-{x}", "{x}.abs()"),
    *("{x} / ({y}.abs() + 1)", "torch.maximum({x}, {y})", "{x}.relu()", "{x}.clamp(-3, 2.7)"),
    *("{x} * {y}[0, 0]", "F.leaky_relu({x}, 0.1)", "{x}.clone()", "{x}.t().contiguous().t()"),
    *("{x} / ({x}.abs().amax(-1, keepdim=True) + 0.01)", "{x}.flip(0)", "{x}.roll(3, 1)"),
    "torch.cat((-{x}[:, {half}:], {x}[:, :{half}]), -1)",
    "torch.cat(({x}[:1], {x}[1:] * {n}))",
    "torch.stack((-{x}[:, 1::2], {x}[:, ::2]), -1).flatten(1)",
    "F.pad({x}[:, 1:], (0, 1), value=0.5)",
    "{x}.triu(-1)",
    "{x}[:, None].expand(-1, 2, -1).reshape(-1, {columns})[1::2]",
)
_ILL_CONDITIONED = (
    *("{y} - {x}", "{x} + {n}", "{n} - {x}", "{x}.round()", "{x}.floor()", "{x}.trunc()"),
    *(
        "{x}.float().pow(2)",
        "{x}.bfloat16() ** 3",
        "{n} / ({x}.abs() + 0.25)",
        "{x}.sign()",
        "{x}.nan_to_num(1, 2)",
    ),
    *("torch.where({x} > {y}, {x}, {n})", "{x}.masked_fill({y} <= {n}, -4)", "({x} >= {y}) * {x}"),
    *("{x} - {x}.amax(0)", "{x} - {x}.min()", "{x} * {x}.max(1, keepdim=True).values"),
    *("({x}.double() * {n} + {y}).to({t})", "{x}.to(torch.float8_e5m2).to({t})"),
    "{x}.clamp(-448, 448).to(torch.float8_e4m3fn).to({t})",
    "{x} + torch.arange({columns}) % 5",
    "{x} * ({x} > 0).any(-1, keepdim=True)",
    "{x} * torch.full_like({y}, {n}) + torch.zeros_like({x})",
    "({codes} * 3 // 16).to({t})",
    "({codes}.to(torch.uint8) - {codes} % 7) * {n}",
    "(({codes} << 4 >> 3) ^ {codes}.flip(1)) / 8",
    "{codes}.sum(-1, keepdim=True).to({t}) / 64 + {x}",
    "({codes}.int() * 16843009).to({t}) * 2.0**-30",
)
"""They magnify a small difference, so they never follow a value that may have one."""
_CODES = "({x}.nan_to_num(0) * 20).clamp(-128, 127).to(torch.int8)"
_LIBRARY = (
    *("F.silu({x})", "F.gelu({x}, approximate='tanh')", "{x}.sigmoid()", "{x}.tanh()"),
    *("({x}.abs() + 0.5).rsqrt()", "({x}.abs() + 1).log()", "{x}.abs().sqrt()"),
)
_WRITES = (
    *("{x}.mul_({n})", "{x}.mul_({y})", "{x}.add_({y})", "{x}.copy_({y})", "{x}.clamp_(-1, 2)"),
    *("{x}.neg_()", "{x}.fill_(2)", "torch.mul({y}.expand_as({x}), {n}, out={x})"),
    *("{x}[::2].mul_({n})", "{x}[:, {half}:].copy_({y}[:, :1])", "{x}[:1].zero_()"),
    *("{x}.t().div_({n})", "{x}[:, ::2].mul_({x}[:, 1::2])", "{x}.copy_({x}.flip(1))"),
    "[{x}.copy_({x}.roll(1, 1) * {n}) for _ in range(3)][0]",
    "[{x}.copy_({x}.abs() * ({y} * 0.5)) for _ in range(2)][0]",
    "[{x}.mul_({y}.abs().clamp(max=2)) for _ in range(3)][0]",
)
_VIEWS = ("{x}[:, :]", "{x}[:1].expand({rows}, -1)", "{x}[:, -1:].expand(-1, {columns})")


def operators(program, x, earlier=(), label="torch", least=1):
    """The last of a few matrices of one shape, as one of `FLOATS`."""
    choices = program.choices
    made = [each for each in earlier if each.shape == x.shape and each.dtype in FLOATS] + [x]
    lines = []
    for step in range(choices.pick(f"{label}.steps", *range(least, least + 6))):
        name = f"{label}{step}"
        kinds = ["compute"] * 12 + ["library", "write", "write", "view", "repeat", "repeat"]
        kind = choices.pick(f"{name}.kind", *kinds)
        if kind == "repeat" and lines:
            line = choices.pick_from(f"{name}.line", lines)
        else:
            source = made[-1]
            if choices.chance(f"{name}.older", 2 if kind == "write" else 6):
                source = choices.pick_from(f"{name}.source", made)
            line = _line(program, name, kind, source, made)
        template, fields = line
        if (result := run(program, template, **fields)) is None:
            continue
        if "writes" in fields:
            program.hazards.append("in-place")
            continue
        lines.append(line)
        if result.dtype not in FLOATS:
            result = run(program, "{x}.float()", x=result)
        made += [result] * (result.shape == x.shape)
        if choices.chance(f"{name}.returned", 12):
            program.hazards.append("returned")
            program.results.append(result)
    # A kernel could not write an expanded view in place.
    return run(program, "{x}.contiguous()", x=made[-1]) if 0 in made[-1].strides else made[-1]


def _line(program, name, kind, x, made):
    choices, (rows, columns) = program.choices, x.shape
    is_steady = not any(each.buffer.reordered for each in made)
    templates = {"library": _LIBRARY, "write": _WRITES, "view": _VIEWS}.get(kind, _STEADY)
    if templates is _STEADY and is_steady:
        templates += _ILL_CONDITIONED
    template = choices.pick(f"{name}.form", *templates).replace("{codes}", _CODES)
    fields = {"x": x, "rows": rows, "columns": columns, "half": columns // 2}
    if "{n}" in template:
        fields["n"] = choices.pick(f"{name}.number", 3, 0.1, -1.7, 0.5)
    if "{t}" in template:
        fields["t"] = "torch." + choices.pick(f"{name}.type", *FLOATS)
    if "{y}" in template:
        shapes = {"columns": (1, columns), "rows": (rows, 1), "matrix": x.shape, "one": (1, 1)}
        operand = choices.pick(f"{name}.operand", *shapes, *["made"] * 4)
        if operand == "made":
            fields["y"] = choices.pick_from(f"{name}.other", made)
        else:
            dtype = choices.pick(f"{name}.other-type", x.dtype, x.dtype, *FLOATS)
            fields["y"] = program.input(name, shapes[operand], dtype)
    if kind == "write":
        fields["writes"] = x
    return template, fields | {"reorders": kind == "library"}
