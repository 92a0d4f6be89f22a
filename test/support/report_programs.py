"""Programs to report on, and a name that tries to be anything but text."""

import torch

import opt_fuse
from opt_fuse.kernels import w8a8

HOSTILE = "</pre></title><script>alert(1)</script><img src=x onerror=alert(2)>[b][/x]&lt;\x1b[2J"


def two_layers(x, first, second, scales):
    for weight in (first, second):
        x = w8a8.linear(x, weight, scales)
    return x.flip(1)


def small_program():
    """Six launches and a torch operation. The second dot cannot join the first."""
    x, scales = torch.empty(1, 256, dtype=torch.bfloat16), torch.empty(256)
    weights = (torch.empty(256, 256, dtype=torch.int8) for _ in range(2))
    return opt_fuse.capture(two_layers, x, *weights, scales, target="mi300x")


def with_hostile_names(text):
    """Rename the dequantizer, and the Python file that the launches come from."""
    quoted = HOSTILE.replace("\x1b", "\\1B")
    text = text.replace("@dequantize_kernel", f'@"{quoted}"')
    return text.replace("report_programs.py", "<i>source.py")
