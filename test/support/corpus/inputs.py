"""Seeded inputs for a layer of M tokens, N outputs and K inputs."""

from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn


@dataclass
class Inputs:
    m: int
    n: int
    k: int
    device: str = "cpu"
    seed: int = 0

    def __post_init__(self):
        device = "cpu" if self.device == "meta" else self.device
        self._drawn = {
            "generator": torch.Generator(device).manual_seed(self.seed),
            "device": device,
        }

    def normal(self, *shape, dtype=torch.bfloat16):
        if self.device == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.randn(shape, **self._drawn).to(dtype)

    def codes(self, *shape, dtype=torch.int8, low=None, high=None):
        """Quantized values, over the whole range of an integer type unless told otherwise."""
        if dtype.is_floating_point:
            return (self.normal(*shape, dtype=torch.float32) * 64).to(dtype)
        if self.device == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        limits = torch.iinfo(dtype)
        low, high = limits.min if low is None else low, limits.max if high is None else high
        return torch.randint(low, high + 1, shape, **self._drawn).to(dtype)

    def scales(self, *shape, dtype=torch.float32):
        return (self.normal(*shape, dtype=torch.float32).abs() / 64 + 1 / 128).to(dtype)

    def activations(self, dtype=torch.bfloat16, width=1):
        return self.normal(self.m, width * self.k, dtype=dtype)

    def weights(self, dtype=torch.int8):
        """K by N, with unit stride along K."""
        return self.codes(self.n, self.k, dtype=dtype).t()

    def block_scales(self):
        """One for each 128 by 128 block of an N by K weight."""
        return self.scales(-(-self.n // 128), -(-self.k // 128))
