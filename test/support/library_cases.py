"""One call of every path of the kernel library, at any size, with its reference and its work."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import library_references as reference
import opt_fuse
from opt_fuse import kernels


@dataclass(frozen=True)
class Case:
    name: str
    call: Callable
    arguments: tuple
    expected: Callable
    """Plain torch, with the same arguments."""
    tolerance: float = 0
    """As a share of the largest expected value. With 0, the values must be equal."""

    def capture(self, target):
        return opt_fuse.capture(self.call, *self.arguments, target=target)

    def check(self, call=None):
        """Raise unless the library, or this stand-in for its call, agrees with the reference."""
        results = (call or self.call)(*self.arguments), self.expected(*self.arguments)
        actual, expected = ([each] if torch.is_tensor(each) else each for each in results)
        for got, wanted in zip(actual, expected, strict=True):
            if self.tolerance:
                slack = self.tolerance * wanted.abs().max()
                reference.assert_rounds(got, wanted.double(), slack)
            else:
                reference.assert_same(got, wanted)


def _coalesced(coalesce):
    def call(sources, old, new):
        outputs = [torch.empty_like(source) for source in sources]
        coalesce(sources, outputs, old, new)
        return outputs

    return call


def cases(m, n, k, target, device="meta", tables=32):
    """Activations are m × k and weights n × k. Both n and k are multiples of 128."""
    fp8, seeds = kernels.fp8_dtype(target), iter(range(10**6))

    def make(*shape, dtype=torch.bfloat16):
        if device == "meta":
            return torch.empty(shape, dtype=dtype, device=device)
        return reference.random_tensor(shape, dtype, next(seeds)).to(device)

    def scales(*shape):
        return make(*shape, dtype=torch.float32)

    def scaled_product(block):
        def product(x, x_scales, weight, weight_scales):
            x_scales, weight_scales = x_scales.view(m, -1), weight_scales.view(n // block[0], -1)
            x = x.float() * reference.spread(x_scales, x.shape, 1, block[1])
            return x @ (weight.float() * reference.spread(weight_scales, weight.shape, *block)).T

        return product

    x, y, x8, w8 = make(m, k), make(m, k), make(m, k, dtype=fp8), make(n, k, dtype=fp8)
    size = max(m * k // tables // 16, 1) * 16
    integers = [make(size, dtype=(torch.int32, torch.int64)[i % 2]) for i in range(tables)]
    weights = [scales(size if i % 3 else 0) for i in range(tables)]
    kinds = (torch.bfloat16, torch.int64, torch.uint8, torch.float32)
    batches = [make(m, max(k // tables, 16), dtype=kinds[i % 4]) for i in range(tables)]
    rows = torch.arange(m, device=device)
    return [
        Case("mul, scalar", lambda x: kernels.mul(x, 1.1), (x,), lambda x: x * 1.1),
        Case("mul, contiguous", kernels.mul, (x, y), torch.mul),
        Case("mul, contiguous f32", kernels.mul, (scales(m, k), scales(m, k)), torch.mul),
        Case(
            "mul, int8 by f32", kernels.mul, (make(m, k, dtype=torch.int8), scales(m, k)), torch.mul
        ),
        Case("mul, by a row", kernels.mul, (x, make(k)), torch.mul),
        Case("mul, by a column", kernels.mul, (x, make(m, 1)), torch.mul),
        Case("mul, narrow rows", kernels.mul, (x.view(-1, 64), make(64)), torch.mul),
        Case("mul, 3-D", kernels.mul, (x.view(m, -1, 64), make(m, 1, 64)), torch.mul),
        Case(
            "quantize_fp8_rowwise",
            lambda x: kernels.quantize_fp8_rowwise(x, fp8),
            (x,),
            lambda x: [each.squeeze(1) for each in reference.quantize_fp8(x, 1, k, fp8)],
        ),
        *(
            Case(
                f"quantize_fp8_blockwise, {rows} × 128",
                lambda x, rows=rows: kernels.quantize_fp8_blockwise(x, rows, fp8),
                (x,),
                lambda x, rows=rows: reference.quantize_fp8(x, rows, 128, fp8),
            )
            for rows in (1, 128)
        ),
        Case(
            "quantize_int4", kernels.quantize_int4, (x,), lambda x: reference.quantize_int4(x, 128)
        ),
        Case(
            "matmul_fp8_rowwise",
            kernels.matmul_fp8_rowwise,
            (x8, scales(m), w8, scales(n)),
            scaled_product((1, k)),
            tolerance=2e-3,
        ),
        Case(
            "matmul_fp8_blockwise",
            kernels.matmul_fp8_blockwise,
            (x8, scales(m, k // 128), w8, scales(n // 128, k // 128)),
            scaled_product((128, 128)),
            tolerance=2e-3,
        ),
        Case(
            "matmul_int4",
            kernels.matmul_int4,
            (x, make(n, k // 2, dtype=torch.uint8), scales(n, k // 128)),
            lambda x, *packed: x.float() @ reference.dequantize_int4(*packed).T,
            tolerance=1e-4,
        ),
        Case(
            "rms_norm",
            kernels.rms_norm,
            (x, make(k)),
            lambda x, weight: torch.rms_norm(x.float(), [k], weight.float(), 1e-6),
            tolerance=1e-5,
        ),
        Case(
            "silu_mul",
            kernels.silu_mul,
            (x, y),
            lambda gate, up: torch.nn.functional.silu(gate.float()) * up,
            tolerance=1e-5,
        ),
        Case(
            "combine_inputs",
            kernels.combine_inputs,
            (integers, integers[::-1], weights),
            reference.combine_inputs,
        ),
        Case(
            "coalesce_batches",
            _coalesced(kernels.coalesce_batches),
            (batches, rows, rows.flip(0)),
            _coalesced(reference.coalesce_batches),
        ),
    ]
