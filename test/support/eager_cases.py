"""Expressions in torch, and data on which its devices, types and rules for scalars show."""

import math
import traceback

import numpy as np
import torch

from eager_oracle import Outcome, against_eager

TYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
}
SHAPE = 48, 64

_FLOATS = (
    *(0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, 0.3, 0.49999997, 3.0, 127.0, -127.5),
    *(448.0, 465.0, 65504.0, 1e-5, 2.0**-24, 1e-16, 1e-39, -1e-39, -88.0, -95.0, -140.0, 1.5e38),
    *(math.inf, -math.inf, math.nan),
)
_INTEGERS = (
    *(0, 1, -1, 2, -2, 3, 7, 8, -8, 31, 32, 63, 64, 127, -128, 255, 257, 2049, 32767, -32768),
    *(2**24 + 2**16 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)),
)


def _each(template, words):
    return [template.replace("@", word) for word in words.split()]


# `x` and `y` are matrices. `z` has no axes, and the type of `y`.
ELEMENTWISE = [
    *_each("x @ y", "+ - * / == != < <= > >= & | ^ << >>"),
    *_each("x @ z", "+ - * / < =="),
    *_each("z @ x", "- * /"),
    *_each("x @ y[:1, :1]", "* /"),
    *_each("x @ 0.3", "+ - * / < >= =="),
    *_each("0.3 @ x", "- /"),
    *_each("torch.@(0.3, x)", "sub mul div"),
    *_each("x @ 3", "+ * / // % & << >> >"),
    *_each("x @ 2049", "+ * / <"),
    *_each("x * @", "1e-39 1e5 math.inf True"),
    *_each("x / @", "127 127.5 448.0 0 1e-39"),
    *_each("x ** @", "0 1 2 3 -1 -2 0.5 -0.5 2.0 2.5 0.3"),
    *_each("torch.@(x, y)", "maximum minimum logical_and logical_or logical_xor"),
    *_each("torch.@(x)", "abs neg sign floor ceil trunc round reciprocal relu square isnan isinf"),
    *_each("torch.@(x)", "isfinite logical_not bitwise_not sqrt rsqrt exp expm1 log log1p sigmoid"),
    *_each("torch.@(x)", "tanh erf sin cos tan asin acos atan asinh acosh atanh"),
    *_each("F.@(x)", "silu gelu softplus mish hardsigmoid hardswish hardtanh leaky_relu relu6"),
    *_each("torch.@(x)", "exp2 log2 nan_to_num"),
    "F.elu(x, 0.5)",
    "F.gelu(x, approximate='tanh')",
    "torch.div(x, 3, rounding_mode='trunc')",
    "torch.fmod(x, 3)",
    "x.clamp(-0.3, 2.7)",
    "x.clamp(3, 2)",
    "x.clamp(min=1e-5)",
    "x.clamp(max=100)",
    "x.clamp(min=y)",
    "x.clamp(max=z)",
    "x.clamp(y, y.flip(0))",
    "torch.where(x > y, x, y)",
    "torch.where(x > 0, x, 0.3)",
    "x.masked_fill(y > 0, 3)",
    "x.masked_fill(y > 0, 2.7)",
    "x.masked_fill(y > 0, z)",
    "x * torch.full_like(x, 2.7) + x.new_full((64,), 3) * torch.ones((), device=x.device)",
    "x.fill_(z.clamp(0, 100))",
    "x.add_(y)",
    "x.mul_(z)",
    "x.div_(0.3)",
    "x.mul_(x)",
    "x.copy_(y.clamp(0, 100).where(y == y, 0))",
    "x[::2].add_(x[1::2])",
    "torch.mul(x, 0.3, out=y)",
    "torch.add(x, x.flip(1), out=y)",
    *_each("x.to(torch.@)", "bool bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2"),
    *_each("x.clamp(0, 100).where(x == x, 0).to(torch.@)", "uint8 int8 int16 int32 int64"),
    "x.to(torch.float8_e4m3fn).to(y.dtype if y.is_floating_point() else torch.float32)",
    "x.t().contiguous()",
    "torch.cat((x[:, 32:], y[:, :7], x[:, :0]), -1)",
    "torch.stack((x[:, ::2], y[:, 1::2]), -1)",
    "x[:3].repeat(2, 1, 2)",
    "F.pad(x, (3, -2, 1, 0), value=1)",
    "x.triu(2)",
    "x.roll((5, -1), (1, 0))",
    "x + torch.arange(64, device=x.device, dtype=y.dtype)",
    *_each("x.@(-1)", "amax amin any all"),
    "x.max()",
    "x.min(0).values",
]
# Their terms may cancel or overflow, so they get ordinary data.
SUMS = [
    "torch.add(x, y, alpha=3)",
    "torch.sub(x, y, alpha=0.3)",
    *_each("torch.@(x, x, y, value=0.3)", "addcmul addcdiv"),
    "x.abs() ** y",
    "1.5 ** x",
    "x @ y[0]",
    *_each("x.@(-1)", "sum mean var std softmax log_softmax"),
    "x.sum(0, dtype=y.dtype)",
    "x.softmax(0, dtype=torch.float32)",
    "torch.linalg.vector_norm(x, dim=-1)",
    "F.normalize(x)",
    "F.layer_norm(x, (64,), y[0], y[1])",
    "F.rms_norm(x, (64,), y[0], 1e-6)",
    "x @ y.t()",
    "torch.bmm(x.view(3, 16, 64), y.view(3, 16, 64).mT)",
    "F.linear(x, y, y[0, :48])",
    "torch.addmm(x[:, :48], x, y.t(), beta=0.5, alpha=2)",
    "torch._int_mm(x, y.t())",
    "torch._scaled_mm(fp8(x), fp8(y).t(), z.float(), z.float(), out_dtype=x.dtype)",
    "torch._scaled_mm(fp8(x), fp8(y).t(), x[:, :1].float().contiguous(), y[:1, :48].float(),"
    " bias=x[1, :48], out_dtype=x.dtype)",
]


def function_of(expression):
    names = {"torch": torch, "F": torch.nn.functional, "math": math}
    names["fp8"] = lambda tensor: tensor.to(torch.float8_e4m3fn)
    return eval(f"lambda x, y, z: {expression}", names)


def arguments_for(expression, types, device="cpu"):
    """For an elementwise one, each edge value of `x` meets each of `y`, among ordinary ones."""
    generator = np.random.default_rng(0)
    tensors = []
    for position, dtype in enumerate(TYPES[name] for name in types):
        if dtype.is_floating_point:
            tensor, edges = torch.from_numpy(generator.standard_normal(SHAPE) * 3), _FLOATS
        else:
            tensor, edges = torch.from_numpy(generator.integers(-100, 100, SHAPE)), _INTEGERS
        if expression in ELEMENTWISE:
            line = torch.tensor(edges, dtype=tensor.dtype)
            tensor[: len(line), : len(line)] = line if position else line[:, None]
        tensors.append((tensor > 0 if dtype is torch.bool else tensor).to(dtype))
    tensors.append(tensors[1][-1, -1].clone())
    return [each.to(device) for each in tensors]


def pairs_for(expression, pairs):
    """Mixed types say nothing new of an expression that uses only `x`."""
    names = compile(expression, "", "eval").co_names
    return [pair for pair in pairs if pair[0] == pair[1] or "y" in names or "z" in names]


def outcome_of(expression, types, device="cpu", executor="auto", target=None):
    arguments = arguments_for(expression, types, device)
    if expression == "F.gelu(x)" and device == "cpu":  # oneDNN's makes NaN of infinity.
        arguments[0][arguments[0] == math.inf] = 1
    each_element = expression in ELEMENTWISE
    return against_eager(function_of(expression), arguments, executor, target, each_element)


def outcome_on_card(case, device="cuda", executor="auto"):
    """Never raises. Where the card is wrong, the evaluator shows whether the formula is."""
    try:
        if (outcome := outcome_of(*case, device, executor)).status != "wrong":
            return outcome
        evaluated = outcome_of(*case, device, "evaluator").status
        return Outcome("wrong", f"{outcome.detail} (on the evaluator: {evaluated})")
    except Exception:
        return Outcome("wrong", traceback.format_exc(limit=-2)[-600:])
