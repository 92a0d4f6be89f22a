"""Kernels from FlagGems and Liger, imported unmodified, against the torch ops they stand for."""

import pytest
import torch
from torch.nn import functional

import opt_fuse
from corpus.measure import importing_for

X = torch.randn(37, 100, generator=torch.Generator().manual_seed(0))
ROWS = X[0].abs().mul(999).long() % 37

GEMS = {
    "softmax": (lambda gems, x: gems.softmax(x.bfloat16(), 0), X.bfloat16().softmax(0)),
    "cummax": (lambda gems, x: gems.cummax(x, 1), X.cummax(1)),
    "argmax": (lambda gems, x: gems.argmax(x), X.argmax()),
    "topk": (lambda gems, x: gems.topk(x, 5), X.topk(5)),
    "sort": (lambda gems, x: gems.sort(x), X.sort()),
    "var_mean": (lambda gems, x: gems.var_mean(x, [1]), torch.var_mean(X, 1)),
    "embedding": (lambda gems, x: gems.embedding(x, ROWS), X[ROWS]),
}


@pytest.mark.parametrize("name", GEMS)
def test_flag_gems(name):
    call, expected = GEMS[name]
    with importing_for("h100"):
        gems = pytest.importorskip("flag_gems")
        program = opt_fuse.capture(lambda x: call(gems, x), X, target="h100")
    torch.testing.assert_close(program.run(X), expected)


def test_liger_cross_entropy():
    with importing_for("h100"):
        liger = pytest.importorskip("liger_kernel.ops.cross_entropy")
        with opt_fuse.evaluate_launches("h100"):
            loss, *_ = liger.LigerCrossEntropyFunction.apply(X.clone(), ROWS[:37], None)
    torch.testing.assert_close(loss, functional.cross_entropy(X, ROWS[:37]))
