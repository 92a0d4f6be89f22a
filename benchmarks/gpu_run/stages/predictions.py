"""The cost model's time for a program, beside the measured one."""

from __future__ import annotations

import functools

import torch

from card import Card
from gpu_run.cold import time_cold
from gpu_run.worker import Fields, Worker
from layer_kernels import capture_matmul, capture_w8a8, optimized
from opt_fuse import Program, Tile
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.runtime.checking.torch_data import seeded_inputs
from opt_fuse.runtime.checking.verification import on_device, outputs_of

LAYERS = [
    *(("w8a8", m, 4096, 4096) for m in (1, 16, 256, 4096)),
    *((kind, m, 4096, 4096) for kind in ("bf16", "fp8", "w4a16") for m in (16, 4096)),
    *(("w8a8", m, 4096, 14336) for m in (1, 64)),
]
_AUTHORS_TILE = Tile(64, 64, 64, 4, 2)


def run(worker: Worker) -> None:
    worker.run_items(
        {
            f"{kind} {m} x {n} x {k}": functools.partial(_compare, kind, (m, n, k))
            for kind, m, n, k in LAYERS
        }
    )


def _compare(kind: str, shape: tuple[int, int, int], card: Card) -> Fields:
    gpu = card.gpu
    shape = card.size(shape, (min(shape[0], 80), 128, 256))
    if kind == "w8a8":
        original = capture_w8a8(*shape, gpu.name)
        forms = {fusion: original.optimize(fusion) for fusion in ("auto", "always")}
    elif kind == "fp8" and not gpu.arch.fp8_formats:
        return {"status": "skipped", "note": f"{gpu.name} has no fp8"}
    else:
        lhs = gpu.arch.fp8_formats[0] if kind == "fp8" else "bfloat16"
        rhs = "int4" if kind == "w4a16" else lhs
        original = capture_matmul(*shape, lhs, rhs, gpu.name, _AUTHORS_TILE)
        forms = {"retiled": optimized(original, retile=True)}

    inputs, execute = seeded_inputs(original, card.device), on_device(card.device)
    expected = outputs_of(original, execute, inputs)
    faults = [
        f"{form}: {mismatch}"
        for form, program in forms.items()
        for mismatch in program.mismatches(expected, outputs_of(program, execute, inputs))
    ]
    times = {form: _times(x, inputs, card) for form, x in ({"original": original} | forms).items()}
    verdict = {"status": "wrong", "note": "; ".join(faults)} if faults else {}
    return {"shape": shape, "forms": times} | verdict


def _times(program: Program, inputs: list[torch.Tensor], card: Card) -> Fields:
    costs = launch_costs(program.fitted(card.gpu.name).module, card.gpu)
    launches = [
        {"predicted_us": x.seconds * 1e6, "bound": x.bound, "tile": x.tile and x.tile.as_dict()}
        for x in costs
    ]
    predicted = {"predicted_us": sum(x["predicted_us"] for x in launches), "launches": launches}
    return predicted | time_cold(card, program.launcher(card.device), inputs)
