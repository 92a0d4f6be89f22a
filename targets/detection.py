from __future__ import annotations

from opt_fuse.targets.gpus import Gpu


def detect() -> Gpu | None:
    return None
