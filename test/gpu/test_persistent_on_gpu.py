"""Persistent programs and descriptors, on a card. Products of small whole numbers are exact."""

import itertools

import pytest
import torch

from large_layers import KINDS, emitted, gate_and_up, operands, oracle, product
from opt_fuse import kernels


def on_card(card, function, kind, weights=1):
    """A program with several ragged tiles for each of its programs, and its arguments."""
    name, arch = card.gpu.name.partition(":")[0], card.gpu.arch
    if kind in ("rowwise", "blockwise") and not arch.fp8_formats:
        pytest.skip("the card has no fp8")
    sizes, target = (
        ((130, 72, 256), f"{name}:2") if card.is_rehearsal else ((2000, 2056, 512), name)
    )
    tile = "64x64x128:num_stages=2:persistent=1"
    if arch.descriptors:
        tile += ":num_stages=3:descriptor_loads=1:descriptor_stores=1"
    arguments = operands(kind, *sizes, name, weights, card.device)
    return emitted(function, arguments, target, tile), arguments


def run(card, program, arguments):
    return program.run(*itertools.chain(*arguments), executor=card.executor)


@pytest.mark.parametrize("kind", KINDS)
def test_persistent_programs(card, kind):
    program, arguments = on_card(card, product(kind), kind)
    assert torch.equal(run(card, program, arguments).cpu(), oracle(*arguments))


def test_gate_and_up(card):
    program, (x, gate, up) = on_card(card, gate_and_up("bfloat16"), "bfloat16", weights=2)
    expected = kernels.silu_mul(*(oracle(x, w).to(card.device) for w in (gate, up)))
    torch.testing.assert_close(run(card, program, (x, gate, up)), expected)


def test_a_graph_keeps_the_memory_of_its_descriptors(card):
    program, (x, w) = on_card(card, product("int8"), "int8")
    run(card, program, (x, w))
    graph = card.interface.CUDAGraph()
    with card.interface.graph(graph):
        y = run(card, program, (x, w))
    x[0].neg_()
    graph.replay()
    assert torch.equal(y.cpu(), oracle(x, w))
