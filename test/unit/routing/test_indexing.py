"""Gathers and scatters outside routed matmuls: tables, the KV cache, and torch's operators."""

import importlib.util
import re

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from compiled import compiled_mismatches
from differential import mismatches, outputs
from eager_oracle import against_eager, emitted, operators_of
from fuzzer import campaign
from fuzzer.check import check
from fuzzer.choices import Choices
from indexed_layers import cache_write, nf4
from opt_fuse.runtime.emulator import CORNERS
from opt_fuse.runtime.torch.eager import evaluate_launches
from routing_programs import counted_twice, moved

pytestmark = pytest.mark.filterwarnings("ignore")
OPERATORS = {
    "embedding": lambda x, i: torch.nn.functional.embedding(i.view(2, 2), x),
    "index_select": lambda x, i: x.t().index_select(1, i.int()),
    "gather": lambda x, i: x.gather(0, i[:, None].expand(4, 3)),
    "negative": lambda x, i: x[i - 6, 1:],
    "two axes": lambda x, i: x[i, i % 5],
    "index_copy_": lambda x, i: x.index_copy_(0, i, x.new_ones(4, 5) * i[:, None]),
    "index_put_": lambda x, i: x.index_put_((i - 6,), x.new_full((5,), 3)),
    "scatter_": lambda x, i: x.scatter_(0, i[:, None], x.new_ones(4, 5)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_gives_eagers_bits(name):
    arguments = torch.randn(6, 5), torch.tensor([5, 0, 3, 2])
    function = OPERATORS[name]
    fused = opt_fuse.capture(function, *arguments).optimize("always")
    assert not mismatches(outputs(function, arguments), outputs(fused.run, arguments), ())
    assert against_eager(function, arguments).status == "exact"


@pytest.mark.parametrize("index", [6, -13, 2**32])
@pytest.mark.parametrize("name", ["embedding", "negative", "index_copy_"])
def test_an_index_out_of_range_is_an_error_as_in_torch(name, index):
    x, good = torch.randn(6, 5), torch.tensor([5, 0, 3, 2])
    bad = torch.tensor([5, index + 6 * (name == "negative"), 3, 2])
    with pytest.raises((IndexError, RuntimeError)):
        OPERATORS[name](x, bad)
    with pytest.raises(opt_fuse.OptFuseError, match="index out of range"):
        emitted(opt_fuse.capture(OPERATORS[name], x, good)).run(x, bad)


def test_an_accumulating_write_stays_with_torch():
    def function(x, i):
        return x.index_put_((i,), x[:2] * 2, accumulate=True)

    program = opt_fuse.capture(function, torch.randn(6, 5), torch.tensor([1, 1])).optimize("always")
    assert any("index_put" in name for name in operators_of(program))


@triton.jit
def by_low_bits(table, keys, out, TYPE: tl.constexpr):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(table + tl.load(keys + at).to(TYPE)))


@pytest.mark.parametrize("type_", [tl.int32, tl.int16, tl.uint8])
def test_a_truncated_index_loses_its_high_bits(type_):
    def function(table, keys):
        by_low_bits[(1,)](table, keys, out := table.new_empty(4), type_)
        return out + 1

    table, rows = torch.arange(32.0), torch.tensor([3, 9, 20, 5])
    keys = rows + (7 << type_.primitive_bitwidth)
    fused = opt_fuse.capture(function, table, keys).optimize()
    assert (fused.launch_count, fused.operator_count) == (1, 0)
    assert torch.equal(fused.run(table, keys), rows + 1.0)


def test_equal_atomics_both_count():
    arguments = torch.ones(1), torch.arange(8)
    fused = opt_fuse.capture(counted_twice, *arguments).optimize("always")
    assert fused.run(*arguments).tolist() == [2] * 8


def test_an_index_may_lead_beyond_a_view_into_its_tensor():
    def function(x, slots, cache):
        moved(x * 2, slots, scatters=True, out=cache)

    cache = torch.zeros(2, 4, 128)
    opt_fuse.fuse(function, strict=True)(torch.ones(2, 128), torch.tensor([1, 6]), cache[0])
    assert cache[..., 0].flatten().tolist() == [0, 2, 0, 0, 0, 0, 2, 0]


def layer_of(style, *sizes):
    if style == "conch" and not importlib.util.find_spec("conch"):
        pytest.skip("a package of the corpus is not installed")
    return cache_write(style, *sizes)


@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("style", ["torch", "conch"])
def test_a_projection_its_rotation_and_the_caches_write_are_one_exact_launch(style, m):
    layer = layer_of(style, m)
    fused = layer.capture().optimize("always")
    assert (fused.launch_count, fused.operator_count) == (1, 0)
    with evaluate_launches("h100"):
        expected = outputs(layer.function, layer.arguments)
    assert not mismatches(expected, outputs(fused.run, layer.arguments), ())


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("style", ["torch", "conch"])
def test_the_caches_write_on_the_emulator(style, target):
    original = (layer := layer_of(style)).capture(target)
    assert not compiled_mismatches(original, original.optimize("always"), layer.arguments, CORNERS)


@pytest.mark.parametrize(("m", "launches"), [(1, 1), (16, 2)])
def test_auto_merges_the_caches_write_at_llamas_sizes(m, launches):
    """With 16 rows the quantizer stays apart."""
    fused = layer_of("conch", m, 4096, (32, 8), 128, "meta").capture().optimize()
    assert (fused.launch_count, fused.operator_count) == (launches, 0)


def test_nf4s_table_is_read_once_and_not_in_the_loop():
    layer = nf4(k=1024)
    fused = layer.capture().optimize("always")
    assert (fused.launch_count, fused.operator_count) == (1, 0)
    assert len(re.findall(r"tt\.load .*: !tt\.ptr<f32>", str(fused))) == 16
    result = fused.run(*layer.arguments).float()
    torch.testing.assert_close(result, layer.expected(), atol=0.05, rtol=2e-3)


def test_another_batch_size_gets_its_own_indices():
    def function(x, table, i):
        return (x * table[i]).relu()

    fused = opt_fuse.fuse(function, fusion="always", strict=True)
    for m in (20, 21, 23, 29, 17, 22):
        arguments = torch.randn(m, 8), torch.randn(21, 8), torch.randint(-21, 21, (m,))
        assert torch.equal(fused(*arguments), function(*arguments))


def test_a_seeded_run_of_routed_programs_finds_nothing():
    summary = campaign.Summary()
    for seed in range(8):
        summary.add(seed, check(Choices(seed, {"generator": "routing"})))
    assert not summary.failures, summary
    assert summary.counts["after"] < summary.counts["before"], summary
