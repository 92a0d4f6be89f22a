"""Writes the captured programs that the lit tests of routing read, into the folder given."""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

import opt_fuse
from indexed_layers import cache_write, microscaled, nf4
from routed_layers import Sizes, library


@triton.jit
def move(x, ids, out, SCATTERS: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, 128)
    other = tl.load(ids + row)
    source, target = (row, other) if SCATTERS else (other, row)
    tl.store(out + target * 128 + lanes, tl.load(x + source * 128 + lanes))


@triton.jit
def first_rows(x, count, out):
    for row in range(tl.load(count)):
        tl.store(out + row, tl.load(x + row))


@triton.jit
def degrees(sources, targets, counts):
    edges = tl.arange(0, 8)
    tl.atomic_add(counts + tl.load(sources + edges), 1)
    tl.atomic_add(counts + tl.load(targets + edges), 1)


def counted_twice(x, ids):
    degrees[(1,)](kept := ids.abs(), kept, counts := ids.new_zeros(8))
    return counts


def moved(x, ids, scatters=False, out=None):
    move[(len(ids),)](x, ids, out := torch.empty_like(x) if out is None else out, scatters)
    return out


def loaded_bound(x, ids):
    first_rows[(1,)](x, ids, x[1])


CHAINS = {
    "gathered": lambda x, ids: moved(moved(x * 2, ids), ids, scatters=True),
    "scattered": lambda x, ids: moved(x, ids, scatters=True) * 2,
    "computed-index": lambda x, ids: x[ids - 1],
    "costly-index": lambda x, ids: moved(x, (x.repeat(1, 64) > 0).sum(1) % 8),
    "in-place": lambda x, ids: moved(moved(x, ids), ids, out=x),
    "equal-atomics": counted_twice,
    "data-dependent": loaded_bound,
}

if __name__ == "__main__":
    arguments = torch.ones(8, 128), torch.arange(8)
    programs = {name: opt_fuse.capture(f, *arguments, target="h100") for name, f in CHAINS.items()}
    programs |= {
        "part": opt_fuse.capture(moved, arguments[0][:4], arguments[1][:4], target="h100"),
        "sorted": library(Sizes()).capture(),
        "unsorted": library(Sizes(), is_sorted=False).capture(),
        "cache": cache_write("torch").capture(),
        "table": nf4().capture(),
        "mxfp4": microscaled("mxfp4", device="meta").capture("b200"),
    }
    (folder := Path(sys.argv[1])).mkdir(exist_ok=True)
    for name, program in programs.items():
        (folder / f"{name}.mlir").write_text(str(program))
