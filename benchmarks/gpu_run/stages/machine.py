"""Finds the card, and lists the versions of what will run on it."""

from __future__ import annotations

import importlib.metadata
import os
import platform

from card import Card
from gpu_run.worker import Fields, Worker

_PACKAGES = ("torch", "triton", "jax", "jaxlib", "numpy", "ml_dtypes", "pytest")


def run(worker: Worker) -> None:
    worker.run_items({"the card": _describe})


def _describe(card: Card | None) -> Fields:
    if card is None:
        return {"status": "skipped", "note": "there is no GPU"}
    properties, gpu = card.properties, card.gpu
    return {
        "card": f"{properties.name} (target {gpu.name})",
        "target": gpu.name,
        "architecture": gpu.arch.name,
        "cores": {"card": properties.multi_processor_count, "table": gpu.cores},
        "l2_mib": {"card": properties.L2_cache_size / 2**20, "table": gpu.l2_mib},
        "host_cores": len(os.sched_getaffinity(0)),
        "versions": {"python": platform.python_version()} | {x: _version(x) for x in _PACKAGES},
    }


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
