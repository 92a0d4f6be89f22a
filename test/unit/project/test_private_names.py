"""The linter keeps the private names of torch and Triton in one module each."""

import subprocess
import sys

import pytest

pytest.importorskip("ruff")

TORCH, TRITON = "frontends/torch_internals.py", "targets/triton_internals.py"


@pytest.mark.parametrize(
    ("code", "home"),
    [
        ("import torch\n\ntorch._C.DisableTorchFunction()", TORCH),
        ("from torch.utils._python_dispatch import Mode\n\nMode()", TORCH),
        ("def schema(op):\n    return op._schema", TORCH),
        ("from triton._C import libtriton\n\nlibtriton.ir.context()", TRITON),
        ("from triton.runtime.jit import JITFunction\n\nJITFunction()", TRITON),
        ("import triton\n\nprint(triton.knobs.runtime)", TRITON),
    ],
)
def test_a_private_name_is_refused_outside_its_module(root, code, home):
    def lint(path):
        command = [sys.executable, "-m", "ruff", "check", "--stdin-filename", path]
        return subprocess.run(command, input=f"{code}\n", text=True, cwd=root).returncode

    assert [lint(path) for path in ("runtime/planted.py", home, "test/planted.py")] == [1, 0, 0]
