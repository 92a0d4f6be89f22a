"""Launches that overlap give the bits of launches that do not."""

import pytest

torch = pytest.importorskip("torch")

import opt_fuse  # noqa: E402
from dependent_kernels import pair, shift  # noqa: E402
from launch_kernels import integers, layer  # noqa: E402
from opt_fuse.kernels import w8a8  # noqa: E402


def stack(x, w, scales):
    """Each layer reads what the last wrote, and may write memory that the last one reads."""
    for _ in range(4):
        x = w8a8.linear(x, w, scales)
    return x


@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
def test_a_stack_of_layers_gives_the_bits_of_plain_launches(card, in_graph):
    size = card.size(4096, 128)
    x, w, scales = layer(1, size, size, device=card.device)
    original = opt_fuse.capture(stack, x, w, scales)
    program, expected = original.optimize("always"), stack(x, w, scales)
    dependent = {launch.options.get("launch_pdl", False) for launch in program.host.launches}
    assert dependent == {card.gpu.arch.dependent_launch}

    def run():
        return [program.run(x, w, scales, executor=card.executor) for _ in range(card.size(200, 1))]

    results = run()
    if in_graph:
        graph = card.interface.CUDAGraph()
        with card.interface.graph(graph):
            results = run()
        graph.replay()
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("style", ["waits", "loads-bias-first", "never-waits"])
def test_an_authors_dependent_kernel_follows_a_merged_one(card, style):
    if not card.gpu.arch.dependent_launch:
        pytest.skip("the author's kernel needs sm_90 or later")
    x, bias = (integers(128, seed=seed).to(card.device) for seed in (0, 1))
    program = opt_fuse.capture(lambda x, b: shift(pair(x, b, "waits"), b, style, True), x, bias)
    program = program.optimize("always")
    results = [program.run(x, bias, executor=card.executor) for _ in range(card.size(1000, 1))]
    assert all(result.tolist() == (x + 3 * bias).cumsum(0).tolist() for result in results)
