"""The ways to multiply."""

from __future__ import annotations

from opt_fuse.targets.strategies import Dots, Role


class DotsAsWritten(Dots):
    operands = Role.ROW, Role.COLUMN
