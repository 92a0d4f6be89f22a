"""Files: their bytes as text, replacing one safely, and where opt-fuse keeps its own."""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path

from opt_fuse.support.errors import OptFuseError

PACKAGE_FOLDER = str(Path(__file__).parents[1])


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Raises `UnicodeDecodeError`."""
    return with_plain_newlines(data.decode(json.detect_encoding(data), errors))


def with_plain_newlines(text: str) -> str:
    return re.sub(r"\r?\r\n|\r", "\n", text)


def replace_file(destination: str | os.PathLike[str], text: str) -> None:
    """Replace a file in one step, or raise an `OptFuseError` that names it."""
    path = Path(destination)
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")  # Such as /dev/null or a pipe.
            return
        path = path.resolve()
        partial = path.with_name(f".opt-fuse-{os.urandom(6).hex()}")
        try:
            with partial.open("x", encoding="utf-8") as file:
                file.write(text)
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OptFuseError(f"cannot write {destination}: {error.strerror}") from None


def cache_folder() -> Path:
    """Where opt-fuse keeps what outlives a process. It may not exist yet."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OPT_FUSE_CACHE_DIR") or Path(shared, "opt-fuse"))
