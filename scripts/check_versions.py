"""Run the tests against the oldest, the pinned and the newest Python, Triton, jaxlib and torch.

Each set gets a virtual environment, which later runs reuse. Other arguments go to pytest.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class VersionSet:
    python: str | None
    """None stands for the newest that is installed."""
    torch: str
    packages: str
    flax: str
    """Qwix imports it, and each release of it works with only a few of JAX's."""


SETS = {
    "pinned": VersionSet(
        "3.11", "torch==2.13.0", "triton==3.7.1 jax==0.10.2 jaxlib==0.10.2", "flax==0.12.8"
    ),
    # Triton 3.6's interpreter, which some tests compare with, fails on a later NumPy.
    "oldest": VersionSet(
        "3.12",
        "torch==2.11.0",
        "triton==3.6.0 jax==0.11.2 jaxlib==0.11.2 numpy<2.4",
        "flax==0.12.12",
    ),
    # The last jaxlib that has Triton's dialect.
    "newest": VersionSet(
        None, "torch", "triton jax==0.12.1 jaxlib==0.12.1 ml_dtypes numpy", "flax"
    ),
}


def interpreters() -> dict[tuple[int, ...], Path]:
    """The Pythons on the path or in pyenv that really run, by version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = {}
    for folder in [*map(Path, os.get_exec_path()), *sorted(pyenv.glob("versions/*/bin"))]:
        for path in folder.glob("python3.*"):
            if version := re.fullmatch(r"python(3)\.(\d\d)", path.name):
                runs = subprocess.run([path, "-c", "import venv"], capture_output=True)
                if runs.returncode == 0:
                    found.setdefault(tuple(map(int, version.groups())), path)
    return found


def prepare(versions: VersionSet, folder: Path) -> None:
    if not (folder / "bin" / "python").exists():
        found = interpreters()
        wanted = tuple(map(int, versions.python.split("."))) if versions.python else max(found)
        if wanted not in found:
            raise FileNotFoundError(f"no python{versions.python} on the path or in pyenv")
        subprocess.run([found[wanted], "-m", "venv", folder], check=True)
    for arguments in (
        ["--upgrade", versions.torch, "-r", "requirements/test.txt"],
        # torch asks for a Triton of its own, so ours goes in after it.
        ["--upgrade", *versions.packages.split()],
        ["--no-deps", "-r", "requirements/corpus.txt", "--editable", "."],
        ["--upgrade", "--no-deps", versions.flax],
    ):
        pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*pip, *arguments], cwd=ROOT, check=True)


def passes_tests(folder: Path, jobs: int, pytest_arguments: list[str]) -> bool:
    tools = folder / "bin"
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    commands = [
        ["python", "--version"],
        ["opt-fuse", "--version"],
        ["lit", "-sv", f"-j{jobs}", f"--param=output={folder / 'lit'}", "test/lit"],
        ["pytest", "-q", f"-n{jobs}", "--dist=loadfile", *pytest_arguments],
    ]
    statuses = [
        subprocess.run([tools / name, *rest], cwd=ROOT, env=environment).returncode
        for name, *rest in commands
    ]
    return not any(statuses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETS, action="append")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "versions")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--fresh", action="store_true", help="build each environment anew")
    arguments, pytest_arguments = parser.parse_known_args()
    outcomes = {}
    for name in arguments.only or SETS:
        print(f"== {name}", flush=True)
        folder = arguments.folder.resolve() / name
        if arguments.fresh and folder.exists():
            shutil.rmtree(folder)
        try:
            prepare(SETS[name], folder)
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            outcomes[name] = f"NOT RUN: {error}"
        else:
            passed = passes_tests(folder, arguments.jobs, pytest_arguments)
            outcomes[name] = "passed" if passed else "FAILED"
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}")
    return 0 if set(outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
