"""The forms of instruction that are emulated. Whatever matches none is refused by name."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.ptx.syntax import Instruction

if TYPE_CHECKING:
    from opt_fuse.runtime.emulator.ptx.threads import Threads

Handler = Callable[["Threads", Instruction], None]

INTEGER = r"[bsu](16|32|64)"
FLOAT = r"f32|f64|b?f16(x2)?"


@dataclass(frozen=True)
class Form:
    run: Handler
    prefix: str
    types: re.Pattern[str]
    modifiers: re.Pattern[str]
    together: int
    """How many threads must reach the instruction before any goes on."""


_FORMS: list[Form] = []
_chosen: dict[str, Form] = {}


def instruction(
    prefixes: str, types: str = "", modifiers: str = "", together: int = 1
) -> Callable[[Handler], Handler]:
    """Declare what a function emulates.

    An opcode must start with one of `prefixes`. Its types, joined by dots, must match `types`, and
    each of its other parts one of `modifiers`.
    """

    def register(run: Handler) -> Handler:
        patterns = re.compile(types), re.compile("|".join(modifiers.split()))
        _FORMS.extend(Form(run, prefix, *patterns, together) for prefix in prefixes.split())
        return run

    return register


def form_of(op: Instruction) -> Form:
    if op.opcode not in _chosen:
        matching = [form for form in _FORMS if _matches(form, op)]
        if not matching:
            raise UnknownInstruction(f"{op.opcode} is not emulated")
        _chosen[op.opcode] = max(matching, key=lambda form: len(form.prefix))
    return _chosen[op.opcode]


def _matches(form: Form, op: Instruction) -> bool:
    return (
        f"{op.opcode}.".startswith(f"{form.prefix}.")
        and bool(form.types.fullmatch(".".join(op.types)))
        and all(map(form.modifiers.fullmatch, op.modifiers - set(form.prefix.split("."))))
    )
