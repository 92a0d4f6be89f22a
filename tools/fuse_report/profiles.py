"""Opens profiles, telling their formats apart by what they hold."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterable
from pathlib import Path

from opt_fuse.support.errors import SourceLine
from opt_fuse.support.files import decode_text
from opt_fuse.tools.fuse_report.chrome_trace import read_chrome_trace
from opt_fuse.tools.fuse_report.dispatches import MalformedTrace, Profile
from opt_fuse.tools.fuse_report.rocprof import read_rocprof

_IN_A_FOLDER = (
    *("*kernel_trace.csv", "*hip_api_trace.csv", "*counter_collection.csv"),
    *("*.pt.trace.json", "*.pt.trace.json.gz"),
)


def read_profiles(paths: Iterable[str | Path]) -> list[Profile]:
    """Read files, and those in a profiler's output folder. Each is read once."""
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        found = [path]
        if path.is_dir():
            found = sorted(file for pattern in _IN_A_FOLDER for file in path.rglob(pattern))
        if not found:
            raise MalformedTrace(f"{path} holds no file named {' or '.join(_IN_A_FOLDER)}")
        files |= {file.resolve(): file for file in found}
    return [read_profile(file) for file in files.values()]


def read_profile(path: str | Path) -> Profile:
    text, file = _text_of(Path(path)), str(path)
    if not text.strip():
        raise MalformedTrace("the file is empty", SourceLine(file, 1))
    if text.lstrip().startswith(("{", "[")):
        return read_chrome_trace(text, file)
    return read_rocprof(text + "\n", file)


def _text_of(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise MalformedTrace(f"cannot read {path}: {reason}") from None
    # A stray byte in some other kernel's name is no reason to refuse the whole profile.
    text = decode_text(data, "replace")
    if (position := text.find("\0")) >= 0:
        raise MalformedTrace(
            "the file is binary; have rocprofv3 write --output-format csv, or torch a Chrome trace",
            SourceLine(str(path), text.count("\n", 0, position) + 1),
        )
    return text
