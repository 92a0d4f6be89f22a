"""A failing run as one file: its input, and its pipeline in MLIR's own resource block."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
import tempfile
from dataclasses import dataclass, field

from opt_fuse.support.errors import InvalidProgram, SourceLine

VERSION = 1

_BLOCK = re.compile(r"\{-#\s*external_resources:\s*\{\s*mlir_reproducer:(.*?)#-\}", re.DOTALL)
_ENTRY = re.compile(r'(\w+):\s*("(?:[^"\\\n]|\\["\\])*")')


@dataclass
class Reproducer:
    text: str
    filename: str
    target: str | None
    plugins: list[str]
    path: str | None
    """Where to write it, or None for a new temporary file."""
    pipeline: list[str] = field(default_factory=list)
    """The passes that have started. The last is the one that failed."""

    def report(self, failure: str, where: SourceLine | None = None) -> None:
        """Say that the last pass failed, and how to see it fail again."""
        name = re.sub(r"\{.*", "", self.pipeline[-1], flags=re.DOTALL)
        where = where or SourceLine(self.filename, 1, 1)
        print(f"{where}: error: the pass '{name}' {failure}", file=sys.stderr)
        self.save()

    def save(self) -> None:
        try:
            if self.path is None:
                handle, self.path = tempfile.mkstemp(".mlir", "opt-fuse-reproducer-")
                os.close(handle)
            with open(self.path, "w", encoding="utf-8", errors="surrogateescape") as file:
                file.write(self._contents())
        except OSError as error:
            print(f"note: cannot write a reproducer: {error}", file=sys.stderr)
            return
        # A reproducer may come from a stranger, so it never loads a plugin by itself.
        plugins = [f"--load-pass-plugin={plugin}" for plugin in self.plugins]
        command = shlex.join(["opt-fuse", *plugins, "--run-reproducer", self.path])
        print(f"note: to see it again, run: {command}", file=sys.stderr)

    def _contents(self) -> str:
        entries = {
            "pipeline": f"builtin.module({','.join(self.pipeline)})",
            "target": self.target or "",
            "version": str(VERSION),
        }
        fields = ",\n".join(
            f"      {key}: {json.dumps(value, ensure_ascii=False)}"
            for key, value in entries.items()
        )
        return (
            f"{self.text.rstrip()}\n\n{{-#\n  external_resources: {{\n    mlir_reproducer: {{\n"
            f"{fields}\n    }}\n  }}\n#-}}\n"
        )


def split_reproducer(text: str, filename: str) -> tuple[str, dict[str, str]]:
    """The text without its reproducer block, and that block's entries."""
    block = _BLOCK.search(text)
    if block is None:
        return text, {}
    entries = {key: json.loads(value, strict=False) for key, value in _ENTRY.findall(block[1])}
    if entries.get("version", str(VERSION)) != str(VERSION):
        raise InvalidProgram(
            f"this reproducer has version {entries['version']}, and this opt-fuse reads {VERSION}",
            SourceLine(filename, text.count("\n", 0, block.start()) + 1, 1),
        )
    return text[: block.start()] + "\n" * block[0].count("\n") + text[block.end() :], entries
