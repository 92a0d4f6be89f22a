"""The stages of a layer in torch, for a chain that takes each from torch or from Triton."""

from dataclasses import replace

from fuzzer.chains import Chain
from fuzzer.maps import Value
from fuzzer.mixed.operators import operators
from fuzzer.mixed.statements import run
from fuzzer.source import FLOATS, Program

_LARGEST = {"int8": 127, "float8_e4m3fn": 448.0}
_NORMS = {
    "rms": "({x} * ({x}.float().pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to({t}) * {w}",
    "library": "F.rms_norm({x}, ({columns},), {w}[0], 1e-5)",
    "softmax": "{x}.softmax(-1)",
    "layer": "F.layer_norm({x}, ({columns},), {w}[0], {w}[0])",
    "unit": "F.normalize({x}.float())",
    "coarse": "{x} / (({x}.float() * 4).abs().floor().clamp(1, 255).sum(-1, keepdim=True) / 64)",
}


def generate(choices):
    program = Program(choices)
    program.is_checked_in_eager = True
    return _Mixed(program).build()


class _Mixed(Chain):
    def compute(self, kind, value):
        has_plain_scales = not (value.group or value.zero_points)
        if self.choices.chance("triton", 3) or not has_plain_scales:
            return super().compute(kind, value)
        if kind == "map":
            return Value(operators(self.program, self._dequantized(value), self.earlier))
        if kind == "norm":
            return self._normalized(value)
        if kind == "quantize":
            return self._quantized(value)
        self.dots += 1
        columns = self.choices.pick("columns", 32, 1, 7, 16, 33, 48, 64, 96)
        product = self._product(value, columns, "dot")
        if kind != "gated":
            return product
        gate, up = map(self._dequantized, (product, self._product(value, columns, "up")))
        return Value(run(self.program, "{gate}.relu() * {up}", gate=gate, up=up))

    def _dequantized(self, value):
        if not value.scales:
            return value.matrix
        wide = "torch." + self.choices.pick("widen", "float32", "float32", "bfloat16")
        template = "{x}.to({t}) * {s}" + " * 0.015625" * (value.matrix.dtype == "int32")
        return run(self.program, template, x=value.matrix, s=value.scales, t=wide)

    def _normalized(self, value):
        x, columns = value.matrix, value.matrix.shape[1]
        kinds = ["rms", "rms", "library", "unit"]
        if not x.buffer.reordered:
            kinds += ["softmax", "coarse", "coarse", *["layer"] * (columns > 8)]
        kind = self.choices.pick("norm", *kinds)
        fields = {"x": x, "t": f"torch.{x.dtype}", "columns": columns}
        if "{w}" in _NORMS[kind]:
            fields["w"] = self.program.input("gain", (1, columns), x.dtype, "plain")
        result = run(self.program, _NORMS[kind], reorders=kind != "coarse", sums=True, **fields)
        return Value(result)

    def _quantized(self, value):
        program, pick = self.program, self.choices.pick
        code = pick("code", "int8", "int8", "float8_e4m3fn")
        fields = {"x": value.matrix, "top": _LARGEST[code], "code": f"torch.{code}"}
        peak = pick(
            "peak",
            "{x}.abs().amax(-1, keepdim=True)",
            "torch.max(-{x}.amin(1, keepdim=True).clamp(max=0), {x}.amax(1, keepdim=True))",
            "{x}.abs().max().view(1, 1)",
        )
        wide = pick("scale", ".float()", ".bfloat16()")
        scales = run(program, f"({peak}{wide} / {{top}}).clamp(min=1e-6)", **fields)
        quotient = pick("quotient", "({x} / {s})", "({x} * (1.0 / {s}))")
        # What NaN becomes as an integer is unspecified.
        rounded = quotient + ".round().nan_to_num(0)" * (code == "int8")
        codes = run(program, rounded + ".clamp(-{top}, {top}).to({code})", s=scales, **fields)
        codes.buffer.small = code == "int8"
        return Value(codes, scales)

    def _product(self, value, columns, label):
        program, x = self.program, value.matrix
        data = "small" if program.data == "small" else "plain"
        if x.dtype != "int8":
            data = self.choices.pick(f"{label}.data", data, "paired", "paired")
        w = program.input(f"{label}_weights", (x.shape[1], columns), x.dtype, data)
        fields = {"x": x, "w": w, "sums": x.dtype != "int8"}
        is_exact = w.buffer.paired or (x.buffer.small and w.buffer.small)
        if x.dtype == "int8":
            forms = ["torch._int_mm({x}.contiguous(), {w}.t().contiguous().t())"] * 2
            if x.shape[1] <= 1024:
                forms += ["torch.mm({x}.float(), {w}.float()).int()"]
                fields["sums"] = self.choices.pick(f"{label}.form", *forms) != forms[0]
        elif x.dtype not in FLOATS and (x.shape[1] % 16 or columns % 16):
            forms = ["{x}.bfloat16() @ {w}.bfloat16()"]
        elif x.dtype not in FLOATS:
            fields["one"] = program.input(f"{label}_scale", (1, 1), "float32", "scales")
            if data != "plain":  # A CPU scales first, and terms would no longer cancel in eager.
                fields["one"] = run(program, "({s} > 0) * 0.125", s=fields["one"])
            forms = [
                "torch._scaled_mm({x}.flatten().contiguous().view_as({x}),"
                " {w}.t().contiguous().t(), {one}.contiguous(), {one}.contiguous(),"
                " out_dtype=torch.float32)"
            ]
            is_exact = False
        else:
            forms = [
                "{x} @ {w}",
                "torch.bmm({x}[None], {w}[None])[0]",
                "torch.addmm({b}, {x}, {w})",
            ]
        form = self.choices.pick(f"{label}.form", *forms)
        if "{b}" in form:
            fields["b"], is_exact = program.input(f"{label}_bias", (1, columns), x.dtype), False
        return replace(value, matrix=run(program, form, reorders=not is_exact, **fields))
