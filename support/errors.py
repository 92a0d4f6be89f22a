"""The errors that opt-fuse raises, and the source positions that they carry."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceLine:
    """A position in a user's file."""

    file: str
    line: int
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class OptFuseError(Exception):
    """The base of every error that names a fault in the input rather than in opt-fuse."""

    def __init__(self, message: str, where: SourceLine | None = None) -> None:
        super().__init__(f"{where}: {message}" if where else message)
        self.message = message
        self.where = where


class InvalidProgram(OptFuseError):
    """Text that does not parse, or IR that does not verify."""
