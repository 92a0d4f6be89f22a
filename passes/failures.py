"""Keeps a fault in opt-fuse itself from costing the user more than one optimization."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from opt_fuse.passes.remarks import Reason, Refusal
from opt_fuse.support.errors import OptFuseError, SourceLine

RAISE_VARIABLE = "OPT_FUSE_RAISE_INTERNAL_ERRORS"

INTERNAL_ERROR = Reason(
    "internal-error",
    "opt-fuse itself failed while raising, merging, tiling or emitting. The launches run as "
    "they were.",
    f"Report it, with the traceback that `{RAISE_VARIABLE}=1` gives",
)


@contextmanager
def contained(*expected: type[Exception]) -> Iterator[None]:
    """Turn every error but the `expected` ones into a `Refusal`, unless the variable is set."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (Refusal, *expected)):
            raise
        if os.environ.get(RAISE_VARIABLE, "0") not in ("", "0"):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        summary = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        raise INTERNAL_ERROR(f"opt-fuse failed at {place} with {summary}") from error


class GroupFailed(OptFuseError):
    """A group cannot be emitted, and no longer holds the launches that it was made from.

    A pipeline that made the group starts again, and leaves the launches of `names` alone.
    """

    def __init__(self, names: Sequence[str], refusal: Refusal, where: SourceLine | None) -> None:
        label = "+".join(f"@{name}" for name in names)
        super().__init__(f"{label} cannot be one kernel: {refusal}", where)
        self.names, self.refusal = tuple(names), refusal

    def __reduce__(self) -> tuple[type[OptFuseError], tuple[str, SourceLine | None]]:
        return OptFuseError, (self.message, self.where)
