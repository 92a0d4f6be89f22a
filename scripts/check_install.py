"""Install opt-fuse as users do, into empty environments outside the checkout, and try it there."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")
}

WITHOUT_EXTRAS = """
import importlib.util, opt_fuse

assert "site-packages" in opt_fuse.__file__, opt_fuse.__file__
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("jax")
assert opt_fuse.load("example.mlir").optimize(fusion="always").launch_count == 1
for use, extra in (("opt_fuse.capture(print)", "torch"), ("import opt_fuse.jax", "jax")):
    try:
        exec(use)
    except ImportError as error:
        assert f"[{extra}]" in str(error), f"{use} does not say what to install: {error}"
    else:
        raise AssertionError(f"{use} worked without {extra}")
"""
WITH_EXTRAS = """
import jax.numpy as jnp, torch
import opt_fuse, opt_fuse.jax
from opt_fuse.kernels import w8a8

x, w = torch.randn(4, 64, dtype=torch.bfloat16), torch.ones(32, 64, dtype=torch.int8)
program = opt_fuse.capture(w8a8.linear, x, w, torch.ones(32))
fused = program.optimize(fusion="always")
assert fused.launch_count == 1
assert torch.equal(fused.run(x, w, torch.ones(32)), program.run(x, w, torch.ones(32)))
assert opt_fuse.jax.fuse(lambda a: a * a + 1)(jnp.arange(3, dtype=jnp.int32)).tolist() == [1, 2, 5]
"""


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    done = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT | variables, text=True, capture_output=True
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def install(requirement: str, folder: Path, **variables: str) -> Path:
    """Returns the folder of the environment's commands."""
    tools = folder / "environment" / "bin"
    if not tools.exists():
        run(sys.executable, "-m", "venv", "--without-pip", tools.parent, cwd=folder)
    pip = [sys.executable, "-m", "pip", "--python", str(tools / "python"), "install"]
    pins = ["--constraint", str(ROOT / "requirements" / "pinned.txt")]
    run(*pip, "--no-compile", *pins, requirement, cwd=folder, **variables)
    return tools


def try_without_extras(tools: Path, folder: Path, has_handler: bool) -> None:
    shutil.copy(ROOT / "examples" / "w8a8_decode.mlir", folder / "example.mlir")
    (package,) = tools.parent.glob("lib/*/site-packages/opt_fuse")
    sources = [
        path
        for entry in (ROOT / "src" / "opt_fuse").iterdir()
        for path in (entry, *entry.rglob("*"))
    ]
    missing = [
        str(relative)
        for path in sources
        if path.suffix in (".py", ".typed", ".json", ".html", ".css", ".js")
        and not (package / (relative := path.relative_to(ROOT / "src" / "opt_fuse"))).exists()
    ]
    if missing:
        raise SystemExit(f"the installed package lacks {', '.join(missing)}")
    if any(package.rglob("libopt_fuse_xla.so")) != has_handler:
        raise SystemExit(f"the XLA handler {'is missing' if has_handler else 'was built'}")
    if run(tools / "opt-fuse", "example.mlir", cwd=folder).count('"fuse.launch"') != 1:
        raise SystemExit("the installed opt-fuse did not fuse the example")
    run(tools / "opt-fuse", "example.mlir", "--target=mi300x", "--emit=amdgcn", cwd=folder)
    run(tools / "fuse-run", "example.mlir", "--check", cwd=folder)
    run(tools / "fuse-report", "example.mlir", "--html", "report.html", cwd=folder)
    run(tools / "python", "-c", WITHOUT_EXTRAS, cwd=folder)


def build(kind: str, folder: Path) -> Path:
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / "dist", ROOT, cwd=folder)
    (built,) = (folder / "dist").iterdir()
    return built


def check(source: str, folder: Path) -> None:
    has_compiler = shutil.which("c++") is not None
    if source == "wheel":
        try_without_extras(install(str(build("wheel", folder)), folder), folder, has_compiler)
    elif source == "sdist":
        try_without_extras(install(str(build("sdist", folder)), folder), folder, has_compiler)
    elif source == "git":
        try_without_extras(install(f"git+{ROOT.as_uri()}", folder), folder, has_compiler)
    elif source == "no-compiler":
        tools = install(str(ROOT), folder, CXX=str(folder / "no-such-compiler"))
        try_without_extras(tools, folder, has_handler=False)
    else:
        run(install(f"{ROOT}[torch,jax]", folder) / "python", "-c", WITH_EXTRAS, cwd=folder)


def main() -> None:
    sources = ["wheel", "sdist", "git", "no-compiler", "extras"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help=f"of {', '.join(sources)} (default: all)")
    chosen = parser.parse_args().sources or sources
    if unknown := set(chosen) - set(sources):
        parser.error(f"no such source: {', '.join(unknown)}")
    for source in chosen:
        with tempfile.TemporaryDirectory(prefix="opt-fuse-install-") as folder:
            check(source, Path(folder))
        print(f"installing from {source}: ok", flush=True)


if __name__ == "__main__":
    main()
