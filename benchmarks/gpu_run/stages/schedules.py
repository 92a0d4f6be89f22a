"""The served layers: as written, under `auto`, with the plain schedule, and written by hand."""

from __future__ import annotations

import functools

import torch

import opt_fuse
from card import Card
from gpu_run.cold import time_cold
from gpu_run.worker import Fields, Worker
from hand_written import PEERS
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.runtime.checking.verification import on_device, outputs_of
from served_layers import LAYERS

CASES = [
    *((name, m, 4096, 14336) for name in ("w4a16", "block-fp8") for m in (1, 16)),
    *((name, 1, 28672, 4096) for name in ("w4a16", "block-fp8", "w8a8")),
    ("w8a8", 1, 4096, 4096),
    ("row-fp8", 4096, 4096, 4096),
]
_TOLERANCE = 2**-6
"""Of the largest result. A hand-written kernel has no guarantee of its own to be held to."""


def run(worker: Worker) -> None:
    worker.run_items(
        {
            f"{name} {m} x {n} x {k}": functools.partial(_compare, name, (m, n, k))
            for name, m, n, k in CASES
        }
    )


def _compare(name: str, shape: tuple[int, int, int], card: Card) -> Fields:
    layer, gpu = LAYERS[name], card.gpu
    if "fp8" in name and not gpu.arch.fp8_formats:
        return {"status": "skipped", "note": f"{gpu.name} has no fp8"}
    shape = card.size(shape, (min(shape[0], 1024), 128, 256))
    inputs = [each.to(card.device) for each in layer.operands(*shape, gpu.name, "cpu")]
    original = opt_fuse.capture(layer.function, *inputs, target=gpu.name)
    forms = {"auto": original.optimize(), "plain": original.optimize(plain=True)}
    execute = on_device(card.device)
    expected = outputs_of(original, execute, inputs)
    faults = [
        f"{form}: {mismatch}"
        for form, program in forms.items()
        for mismatch in program.mismatches(expected, outputs_of(program, execute, inputs))
    ]
    peer = functools.partial(PEERS[name], gpu=gpu)
    forms = {
        "original": original,
        **forms,
        "by hand": opt_fuse.capture(peer, *inputs, target=gpu.name),
    }
    theirs, its = (
        forms[x].run(*inputs, executor=card.executor).float() for x in ("original", "by hand")
    )
    if not torch.allclose(its, theirs, 0, _TOLERANCE * float(theirs.abs().max())):
        faults.append("by hand: its values are not the original's")
    times = {form: _time(program, inputs, card) for form, program in forms.items()}
    verdict = {"status": "wrong", "note": "; ".join(faults)} if faults else {}
    return {"shape": shape, "forms": times} | verdict


def _time(program: opt_fuse.Program, inputs: list[torch.Tensor], card: Card) -> Fields:
    launches = program.fitted(card.gpu.name).host.launches
    tiles = [get_attribute(launch.op, "fuse.tile") for launch in launches]
    return {"tiles": tiles} | time_cold(card, program.launcher(card.device), inputs)
