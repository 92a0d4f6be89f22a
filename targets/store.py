"""The tuning store: what timing on a GPU has decided, for later compilations to follow.

Each verdict is a file of its own, replaced in one step. So writers never wait for each other, and
one that is killed leaves every verdict as it was.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from opt_fuse.support.errors import OptFuseError
from opt_fuse.support.files import cache_folder, decode_text, replace_file
from opt_fuse.targets.cost.search_space import covering
from opt_fuse.targets.gpus import Calibration, Gpu
from opt_fuse.targets.tiles import Tile

FORMAT_VERSION = 1
FOLDER_VARIABLE = "OPT_FUSE_TUNING_DIR"


@dataclass(frozen=True)
class Key:
    """A problem, whatever program it is in and whatever its M within a bucket."""

    fingerprint: str
    """Stands for the kernel's operations, types, layouts and sizes other than M."""
    bucket: int
    """The power of two that M rounds up to."""

    @staticmethod
    def of(fingerprint: str, m: int) -> Key:
        return Key(fingerprint, covering(m))


@dataclass(frozen=True)
class Verdict:
    emit: bool
    """Whether one emitted kernel beat the launches that it would replace."""
    tile: Tile | None = None
    """The fastest tile that was timed. Without one, the model picks."""
    microseconds: float | None = None
    """Of the whole program in which it was timed."""


class Store:
    """The verdicts and the calibration for one GPU and one release of Triton."""

    def __init__(self, gpu: Gpu, root: Path | None = None, triton: str | None = None) -> None:
        self.root = root or Path(os.environ.get(FOLDER_VARIABLE) or cache_folder() / "tuning")
        self._gpu_folder = self.root / f"v{FORMAT_VERSION}" / gpu.name
        self._gpu, self._triton = gpu, triton

    @property
    def folder(self) -> Path:
        return self._gpu_folder / f"triton-{self._triton or _installed_triton()}"

    @property
    def calibration_path(self) -> Path:
        return self.folder / "calibration.json"

    def path(self, key: Key) -> Path:
        return self.folder / f"{key.fingerprint}-m{key.bucket}.json"

    def stamp(self) -> str:
        """Changes whenever a result does, so that caches of optimized programs can key on it."""
        if not os.path.isdir(self._gpu_folder) or not os.path.isdir(self.folder):
            return ""
        # A file that is overwritten in place leaves its folder's time as it was, and a copy may
        # keep the file's own. Nothing can keep its change time.
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    files.append((entry.name, status.st_ino, status.st_size, status.st_ctime_ns))
        return f"{self.folder}@{hashlib.sha256(repr(sorted(files)).encode()).hexdigest()}"

    def get(self, key: Key) -> Verdict | None:
        if not os.path.isdir(self._gpu_folder) or not os.path.exists(path := self.path(key)):
            return None
        try:
            record = json.loads(decode_text(path.read_bytes()))
            if record["version"] != FORMAT_VERSION or not isinstance(record["emit"], bool):
                raise ValueError(f"it is not a verdict of version {FORMAT_VERSION}")
            tile = Tile.from_dict(record["tile"]) if record["tile"] else None
            return Verdict(record["emit"], tile, record["microseconds"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            warnings.warn(f"ignoring the tuning result {path}: {error}", stacklevel=2)
            return None

    def put(self, key: Key, verdict: Verdict) -> None:
        record = {
            "version": FORMAT_VERSION,
            "emit": verdict.emit,
            "tile": verdict.tile.as_dict() if verdict.tile else None,
            "microseconds": verdict.microseconds,
        }
        self.create()
        replace_file(self.path(key), json.dumps(record, indent=1) + "\n")

    def calibrated_gpu(self) -> Gpu:
        """The GPU, with the calibration that is stored for it, if there is one."""
        if not os.path.isdir(self._gpu_folder) or not os.path.exists(path := self.calibration_path):
            return self._gpu
        try:
            record = dict(json.loads(decode_text(path.read_bytes())))
            if record.pop("version") != FORMAT_VERSION:
                raise ValueError(f"it is not a calibration of version {FORMAT_VERSION}")
            return self._gpu.with_calibration(Calibration(**record))
        except (OSError, ValueError, TypeError, KeyError) as error:
            warnings.warn(f"ignoring the calibration {path}: {error}", stacklevel=2)
            return self._gpu

    def put_calibration(self, calibration: Calibration) -> None:
        record = {"version": FORMAT_VERSION, **asdict(calibration)}
        self.create()
        replace_file(self.calibration_path, json.dumps(record, indent=1) + "\n")

    def create(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"cannot make the tuning store {self.folder}: {error.strerror}"
            raise OptFuseError(message) from None


Verdicts = Callable[[Key], Verdict | None]


@functools.cache
def _installed_triton() -> str:
    from importlib.metadata import packages_distributions, version

    # Reading the metadata is far quicker than importing Triton. ROCm's wheels have other names.
    try:
        return version("triton")
    except ModuleNotFoundError:
        return next(map(version, packages_distributions().get("triton", [])), "none")
