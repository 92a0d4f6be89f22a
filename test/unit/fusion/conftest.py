"""Kernels that another release of Triton itself rejects say nothing about opt-fuse."""

import pytest
import triton

PINNED_RELEASE = "3.7."


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    try:
        return (yield)
    except triton.CompilationError as error:
        if triton.__version__.startswith(PINNED_RELEASE):
            raise
        pytest.skip(f"Triton {triton.__version__} rejects this kernel: {error.error_message}")
