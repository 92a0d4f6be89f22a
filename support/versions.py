"""The releases of jaxlib, Triton and torch that opt-fuse works with."""

from __future__ import annotations

import importlib
import os
import re

from opt_fuse.support.errors import OptFuseError

SUPPORTED = {"jaxlib": ("0.10.2", "0.12.2"), "triton": ("3.6", "3.10"), "torch": ("2.11", "2.15")}
"""For each package, its first supported release and the first that is not. As in pyproject.toml."""

OVERRIDE_VARIABLE = "OPT_FUSE_ANY_VERSION"


class UnsupportedVersion(OptFuseError):
    """An installed package is older or newer than any that opt-fuse was tested with."""


def require_supported(package: str) -> None:
    """Import `package`, and raise `UnsupportedVersion` unless its release is a supported one."""
    version = importlib.import_module(package).__version__
    first, end = SUPPORTED[package]
    if _numbers(first) <= _numbers(version) < _numbers(end) or os.getenv(OVERRIDE_VARIABLE) == "1":
        return
    raise UnsupportedVersion(
        f"{package} {version} is not supported; run: pip install '{package}>={first},<{end}' "
        f"(or set {OVERRIDE_VARIABLE}=1 to try this one, untested)"
    )


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
