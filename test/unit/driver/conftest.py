import io
import sys
from dataclasses import dataclass

import pytest

from opt_fuse.tools.opt_fuse import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def opt_fuse(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = main([str(word) for word in words])
        except SystemExit as error:
            status = error.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def inputs(root):
    return root / "test" / "lit" / "driver" / "Inputs"


@pytest.fixture(scope="session")
def small(inputs):
    """The path of a program with one small launch."""
    return inputs / "copy.mlir"


@pytest.fixture(scope="session")
def example(root):
    return root / "examples" / "w8a8_decode.mlir"
