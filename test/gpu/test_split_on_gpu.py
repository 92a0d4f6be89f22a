"""A split K that finishes in its own launch, where programs really do arrive in any order."""

import pytest
import torch

import opt_fuse
from layer_kernels import matmul, optimized

TILE = "16x32x64:num_stages=2:split_k=8"


def twice(a, b):
    """A fill zeroes the first product's counters, and the first product those of the second."""
    return matmul(a, b), matmul(a, b[32:])


@pytest.mark.parametrize("m", [1, 11])
def test_one_launch_gives_the_bits_of_two_every_time(card, m):
    n, k = card.size(4096, 72), card.size(14336, 1024)
    b = torch.randn(n, k, device=card.device).half()
    program = opt_fuse.capture(twice, b[:m].clone(), b)
    one, two = (optimized(program, "never", tile=tile) for tile in (f"{TILE}:one_launch=1", TILE))
    assert (one.launch_count, two.launch_count) == (2, 4)
    # New values each time, so that a stale part from the last call cannot pass for this one's.
    for _ in range(card.size(200, 1)):
        a = torch.randn(m, k, device=card.device).half()
        results = one.run(a, b, executor=card.executor)
        assert all(map(torch.equal, results, two.run(a, b, executor=card.executor)))
    expected = (a.double() @ b.double().T).half()
    torch.testing.assert_close(results[0], expected, rtol=2e-3, atol=5e-2)
