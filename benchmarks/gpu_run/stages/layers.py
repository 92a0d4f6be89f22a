"""The decoder layer of `whole_layers.py`: under eager torch, Inductor and opt-fuse."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util

import torch

from card import Card
from gpu_run.worker import Fields, Worker

CASES = [(form, 1) for form in ("int8-dynamic", "int8-weight-only", "fp8-rowwise", "bf16")]
CASES += [("int8-dynamic", 256)]
_TOLERANCE = 0.05
"""Of the result's norm. The decorator's own check holds each kernel to the contract."""


def run(worker: Worker) -> None:
    worker.run_items(
        {f"llama, {form}, M = {m}": functools.partial(_compare, form, m) for form, m in CASES}
    )


@torch.no_grad()
def _compare(form: str, rows: int, card: Card) -> Fields:
    for package in ("transformers",) if form == "bf16" else ("transformers", "torchao"):
        if importlib.util.find_spec(package) is None:
            return {"status": "skipped", "note": f"{package} is not installed"}
    if "fp8" in form and not card.gpu.arch.fp8_formats:
        return {"status": "skipped", "note": f"{card.gpu.name} has no fp8"}
    import hf_layers
    import whole_layers

    case = whole_layers.Case("llama", form, card.size(rows, min(rows, 17)))
    layer = case.layer(card.device, card.size(hf_layers.LLAMA_8B, hf_layers.TINY))
    found, calls = whole_layers.compiled(layer, card.executor)
    if not found["opt-fuse"].error <= _TOLERANCE:
        return {"status": "wrong", "note": "its values are not eager's, so it was not timed"}
    for name, call in calls.items():
        found[name].compile_s = None  # Other workers have filled Triton's cache.
        with card.only_timing():
            whole_layers.measure(found[name], call, card.site)
    return {"contenders": {name: dataclasses.asdict(each) for name, each in found.items()}}
