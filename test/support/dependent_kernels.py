"""Authors' kernels that use dependent launch, in safe and in unsafe ways."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def shift_kernel(x, bias, y, STYLE: tl.constexpr, SCANS: tl.constexpr):
    """`x + bias`, or its running sum, which cannot be raised."""
    i = tl.arange(0, 128)
    if STYLE == "triggers-first":
        gdc_launch_dependents()
    if STYLE == "stores-first":
        tl.store(y + i, 0)
    if STYLE == "loads-x-first":
        left = tl.load(x + i)
    if STYLE == "loads-bias-first":
        right = tl.load(bias + i)
    if STYLE == "waits-in-a-branch":
        if tl.program_id(0) == 1:
            gdc_wait()
    elif STYLE != "never-waits" and STYLE != "plain":
        gdc_wait()
        gdc_launch_dependents()
    if STYLE != "loads-x-first":
        left = tl.load(x + i)
    if STYLE != "loads-bias-first":
        right = tl.load(bias + i)
    tl.store(y + i, tl.cumsum(left + right, 0) if SCANS else left + right)


def shift(x, bias, style="plain", scans=False):
    y = torch.empty_like(x)
    options = {} if style == "plain" else {"launch_pdl": True}
    shift_kernel[(1,)](x, bias, y, style, scans, **options)
    return y


def pair(x, bias, style="plain"):
    """`x + 2 * bias`, in two launches that merge."""
    return shift(shift(x, bias, style), bias, style)
