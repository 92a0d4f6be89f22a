"""Products of different widths in one launch, where a program runs only one branch."""

import pytest

import opt_fuse
from few_rows import on
from side_by_side import CASES, HALVES, W8A8, differing, projections


@pytest.mark.parametrize("name", CASES)
def test_each_schedule_gives_the_exact_products(card, name):
    if "fp8" in name and not card.gpu.arch.fp8:
        pytest.skip("needs a GPU with fp8")
    if name == "descriptors" and not card.gpu.arch.descriptors:
        pytest.skip("needs tensor descriptors")
    program, arguments, expected = CASES[name].build(card.gpu.name, card.device)
    assert program.launch_count == CASES[name].launches
    assert not differing(program.run(*arguments, executor=card.executor), expected)


@pytest.mark.parametrize("fusion", ["auto", "always"])
@pytest.mark.parametrize(("make", "m"), [(W8A8, 1), (W8A8, 16), (HALVES, 1), (HALVES, 320)])
def test_the_models_pick_for_q_k_and_v_is_exact(card, make, m, fusion):
    widths, k = card.size((4096, 1024, 1024), (256, 128, 128)), card.size(1024, 128)
    function, arguments, expected = projections(make, m, widths, k, card.gpu.name, head=128)
    arguments = [on(card.device, each) for each in arguments]
    program = opt_fuse.capture(function, *arguments, target=card.gpu.name).optimize(fusion)
    for _ in range(card.size(5, 1)):
        assert not differing(program.run(*arguments, executor=card.executor), expected)
