"""Torch operators that merge keep eager's values, whatever they write, repeat or alias."""

import pytest
import torch

import opt_fuse
from differential import mismatches, outputs
from eager_oracle import operators_of
from fuzzer import campaign
from fuzzer.check import check
from fuzzer.choices import Choices
from fuzzer.faults import OPERATOR_FAULTS

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def optimized(function, *arguments, fusion="always", **options):
    arguments = arguments or [torch.randn(8, 32), torch.randn(8, 32)]
    program = opt_fuse.capture(function, *arguments).optimize(fusion, **options)
    expected, actual = outputs(function, arguments), outputs(program.run, arguments)
    assert not mismatches(expected, actual, program.guarantees)
    return program


def written_between_repeats(x, y):
    first, repeat, before = y.abs(), y.abs(), x * 3
    x.add_(repeat)
    return before + x * 3 + first


def input_overwritten_before_the_reader(x, y):
    doubled = x * 2
    x.copy_(y)
    return doubled + x


def written_through_another_view(x, y):
    total = x + y
    total.t()[::2].mul_(3)
    return total.abs()


def one_line_writes_again_and_again(x, y):
    for _ in range(3):
        x[:, 1:].copy_(x[:, :-1] * y[:, 1:])


def a_returned_repeat(x, y):
    return x * y, x * y


def a_constant_that_is_changed(x, y):
    ones = torch.ones_like(x)
    before = x + ones
    ones[0] = y[0]
    return before * (x + ones)


def empty_and_scalar_tensors(x, y):
    return torch.cat((x[:0] * 2, y * x[0, 0])).neg(), x[:0].sum(0) + y[0]


@pytest.mark.parametrize(
    "function",
    [
        written_between_repeats,
        input_overwritten_before_the_reader,
        written_through_another_view,
        one_line_writes_again_and_again,
        a_returned_repeat,
        a_constant_that_is_changed,
        empty_and_scalar_tensors,
    ],
)
def test_writes_and_repeats(function):
    assert all(each.exact for each in optimized(function).guarantees)
    x = torch.randn(8, 32)
    optimized(function, x, x)


def test_returned_repeats_do_not_share_memory():
    first, second = optimized(a_returned_repeat).run(torch.ones(8, 32), torch.ones(8, 32))
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("fusion", ["auto", "always"])
def test_an_operator_that_merges_with_nothing_is_untouched(fusion):
    def function(x, y):
        return torch.softmax(x.cumsum(1), 1).cumsum(0)

    original = opt_fuse.capture(function, torch.ones(8, 32), torch.ones(8, 32))
    program = optimized(function, fusion=fusion)
    assert str(program) == str(original)
    (remark,) = [each for each in program.remarks if each.name == "torch-operator"]
    assert "aten.cumsum" in remark.message


def test_a_batch_invariant_program_leaves_sums_to_torch():
    program = optimized(lambda x, y: (x * y + x).sum(1), batch_invariant=True)
    assert (program.launch_count, operators_of(program)) == (1, ["aten.sum.dim_IntList"])


def test_copies_for_one_operator_are_one_launch():
    def function(x, y):
        return torch.cdist(x.repeat(2, 1).flip(0), y.repeat(3, 1).flip(1), p=3)

    assert optimized(function).launch_count == 1


def mixed(seed):
    return check(Choices(seed, {"generator": "mixed"}))


def test_a_seeded_run_of_mixed_programs_finds_nothing():
    summary = campaign.Summary()
    for seed in range(8):
        summary.add(seed, mixed(seed))
    assert not summary.failures, summary
    assert summary.counts["operators_after"] < summary.counts["operators_before"] / 5, summary


def test_a_norm_of_one_column_is_not_added_once_for_each_part_of_k():
    case = {"generator": "mixed", "columns": 33, "0.stage": "dot", "0.columns": 1}
    case |= {"1.stage": "norm", "1.triton": True, "1.norm.width": 64}
    verdict = check(Choices(fixed=case | {"settings.forced": True, "settings.split": 3}))
    assert "rsqrt" in verdict.source and "split_k=3" in verdict.settings.tile
    assert not verdict.failure, verdict.detail


@pytest.mark.slow
@pytest.mark.parametrize("fault", OPERATOR_FAULTS)
def test_mixed_programs_catch_a_planted_fault(fault):
    with OPERATOR_FAULTS[fault]():
        caught = next(verdict for seed in range(100) if (verdict := mixed(seed)).failure)
    assert caught.failure.startswith(("wrong bits", "out of bound", "PoisonError"))
    assert not check(Choices(fixed=caught.case)).failure
