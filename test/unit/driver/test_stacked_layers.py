"""Equal layers share one kernel, and are analysed once."""

from unittest import mock

import torch

import opt_fuse
from opt_fuse.kernels import w8a8
from opt_fuse.passes import emit_kernels, raise_kernels


def test_equal_layers_are_raised_and_emitted_once():
    def stack(x, layers):
        for weights, scales in layers:
            x = w8a8.linear(x, weights, scales)
        return x

    with torch.device("meta"):
        x = torch.empty(1, 256, dtype=torch.bfloat16)
        layers = [(torch.empty(256, 256, dtype=torch.int8), torch.empty(256)) for _ in range(6)]
    program = opt_fuse.capture(stack, x, layers, target="h100")
    with (
        mock.patch.object(
            raise_kernels, "raise_launch", wraps=raise_kernels.raise_launch
        ) as raised,
        mock.patch.object(emit_kernels, "emit_kernel", wraps=emit_kernels.emit_kernel) as emitted,
    ):
        fused = program.optimize("always")
    assert (program.launch_count, fused.launch_count) == (18, 6)
    assert str(fused).count("tt.func") == 1
    assert (raised.call_count, emitted.call_count) == (3, 1)
