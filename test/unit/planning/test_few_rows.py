"""The schedules for small batches: their values, and the code that they compile to."""

import pytest
import torch

from few_rows import CASES


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("name", CASES)
def test_compiled_code_gives_the_exact_product(name, target):
    program, arguments, expected = CASES[name].build(target)
    (launch,) = program.host.launches
    assert CASES[name].tile.rpartition(":")[2].partition("=")[0] in str(launch.op)
    assert torch.equal(program.run(*arguments, executor="emulator"), expected)
    assert torch.equal(program.run(*arguments), expected)
