"""What the card does, beside the GPU table's peak and the figure that the cost model uses."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl

from card import Card
from gpu_run.cold import time_cold
from gpu_run.worker import Fields, Worker
from opt_fuse.runtime.tuning.timing import measure
from opt_fuse.targets.cost.constants import constants_for

_BLOCK = 4096


@triton.jit
def _read_kernel(words, out, BLOCK: tl.constexpr):
    block = tl.load(words + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.max(block, 0))


@triton.jit
def _one_store_kernel(out):
    tl.store(out, 1)


def run(worker: Worker) -> None:
    item = functools.partial
    worker.run_items(
        {
            "a Triton launch, from Python": item(_launch, True, "eager_us"),
            "a Triton launch, in a graph": item(_launch, True, "graph_us"),
            "a torch operator, from Python": item(_launch, False, "eager_us"),
            "a torch operator, in a graph": item(_launch, False, "graph_us"),
            "reading and writing 1024 MiB": item(_copy, 1024),
            **{f"reading {mib} MiB": item(_read, mib) for mib in (1024, 64, 16, 4)},
            "torch's bf16 matmul of 8192": item(_matmul, "float16"),
            "torch's int8 matmul of 8192": item(_matmul, "int8"),
        }
    )


def _launch(is_triton: bool, mode: str, card: Card) -> Fields:
    out = torch.zeros(1, dtype=torch.int32, device=card.device)
    call = functools.partial(_one_store_kernel[(1,)], out) if is_triton else lambda: out.fill_(1)
    call()
    if out.item() != 1:
        return {"status": "wrong", "note": "the launch did not store its value"}
    with card.only_timing():
        measured = measure(card.site, call, card.size(500, 2))[mode]
    return {
        "unit": "us",
        "measured": measured,
        "model": constants_for(card.gpu).launch_microseconds,
    }


def _words(mib: int, card: Card) -> torch.Tensor:
    count = card.size(mib << 18, 2 * _BLOCK)
    return torch.randint(2**31 - 1, (count,), dtype=torch.int32, device=card.device)


def _copy(mib: int, card: Card) -> Fields:
    words = _words(mib, card)
    # In a graph, `copy_` would be left to the driver, which need not use the cores.
    times = time_cold(card, lambda x, out: torch.neg(x, out=out), [words, torch.empty_like(words)])
    return _bandwidth(2 * words.nbytes, times, card)


def _read(mib: int, card: Card) -> Fields:
    words = _words(mib, card)
    out = words.new_full((len(words) // _BLOCK,), -1)
    read = functools.partial(_read_kernel[(len(out),)], out=out, BLOCK=_BLOCK)
    read(words)
    if not torch.equal(out, words.view(-1, _BLOCK).amax(1)):
        return {"status": "wrong", "note": "the kernel's maxima are not torch's"}
    return _bandwidth(words.nbytes, time_cold(card, read, [words]), card)


def _bandwidth(moved: int, times: Fields, card: Card) -> Fields:
    """The model's figure counts the launch, as the measured one does."""
    peak, fit = card.gpu.terabytes_per_second, constants_for(card.gpu)
    modelled_us = fit.launch_microseconds + moved / (peak * fit.dram_efficiency * 1e6)
    figures = {"measured": _tera(moved, times["cold_us"]), "model": _tera(moved, modelled_us)}
    return {"unit": "TB/s", "table": peak, "bytes": moved} | figures | times


def _matmul(kind: str, card: Card) -> Fields:
    size = card.size(8192, 64)
    a, b = (torch.randn(size, size, device=card.device) for _ in range(2))
    if kind == "int8":
        operands = [(each * 32).clamp(-127, 127).to(torch.int8) for each in (a, b)]
        times = time_cold(card, lambda a, b: torch._int_mm(a, b.T), operands)
    else:
        times = time_cold(card, lambda a, b: a @ b.T, [a.bfloat16(), b.bfloat16()])
    measured = _tera(2 * size**3, times["cold_us"])
    return {"unit": "TOP/s", "measured": measured, "table": card.gpu.teraops.get(kind)} | times


def _tera(count: int, microseconds: float) -> float | None:
    """The stand-in's clock does not see torch's operators, which so take no time."""
    return count / microseconds / 1e6 if microseconds else None
