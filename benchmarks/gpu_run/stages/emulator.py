"""Runs the same binaries on the card and on the emulator, with the same inputs."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from card import Card
from gpu_run.agreement import agreement
from gpu_run.emulated_cases import CASES, Case, Unsupported
from gpu_run.worker import Fields, Worker
from opt_fuse.runtime.arguments import to_numpy
from opt_fuse.runtime.emulator import CORNERS, UnknownInstruction


def run(worker: Worker) -> None:
    worker.run_items(
        {
            name: functools.partial(_compare, make, worker.folder / re.sub(r"[^\w.]+", "-", name))
            for name, make in CASES.items()
        }
    )


def _compare(make: Callable[[Card], Case], stem: Path, card: Card) -> Fields:
    try:
        case = make(card)
        emulated = [to_numpy(case.emulated(CORNERS[0]))]
    except (Unsupported, UnknownInstruction) as error:
        return {"status": "skipped", "note": str(error)}
    on_card = to_numpy(case.on_card([each.to(card.device) for each in case.inputs]))
    if not case.is_exact or on_card.tobytes() != emulated[0].tobytes():
        emulated += [to_numpy(case.emulated(settings)) for settings in CORNERS[1:]]
    inputs = [to_numpy(each) for each in case.inputs]
    fields = agreement(on_card, emulated, case.is_exact, inputs)
    if fields["different"] or fields["other_nan_bits"]:
        # Enough to correct the emulator afterwards, with no card.
        arrays = {"card": on_card} | {f"input{i}": each for i, each in enumerate(inputs)}
        fields["arrays"] = f"{stem}.npz"
        np.savez_compressed(
            fields["arrays"], **{key: x.view(f"u{x.itemsize}") for key, x in arrays.items()}
        )
    return fields
