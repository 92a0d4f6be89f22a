"""Plant errors in the results of the public chains, and count those that the check catches."""

import argparse
import itertools
import sys
from collections import Counter

import ml_dtypes
import numpy as np

from corpus.arguments import parse_with_chains
from corpus.inputs import Inputs
from corpus.measure import capture
from opt_fuse.runtime.arguments import to_numpy
from opt_fuse.runtime.checking.seeded import kinds_of_values, may_take_indices
from opt_fuse.runtime.checking.torch_data import with_random_floats
from opt_fuse.runtime.checking.verification import Reference


def _stored(values, like):
    """Values rounded into the type of an output, saturating."""
    if like.dtype.kind in "iu":
        values, limits = np.rint(values), np.iinfo(like.dtype)
    else:
        limits = ml_dtypes.finfo(like.dtype)
    return np.clip(values, float(limits.min), float(limits.max)).astype(like.dtype)


def scaled(right):
    return _stored(right.astype(np.float64) * 1.02, right)


def _misplaced(right, rows, columns):
    """A part that holds the values of the place before it, as after a wrong index."""
    matrix = right.reshape(-1, right.shape[-1] if right.ndim else 1)
    wrong = matrix.copy()
    wrong[rows, columns] = np.roll(matrix, (1, 1), (0, 1))[rows, columns]
    return wrong.reshape(right.shape)


def wrong_row(right):
    return _misplaced(right, slice(-1, None), slice(None))


def wrong_tile(right):
    return _misplaced(right, slice(-16, None), slice(-16, None))


def codes_low(right):
    """Every 8-bit code, integer or float, becomes the next lower one."""
    if right.itemsize > 1:
        return right
    values = np.arange(256, dtype=np.uint8).view(right.dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    below = np.maximum(np.searchsorted(values, right.astype(np.float64)) - 1, 0)
    return values[below].astype(right.dtype)


def smallest_zeroed(right):
    wrong = right.flatten()
    wrong[np.argsort(np.abs(wrong.astype(np.float64)), kind="stable")[: wrong.size // 10]] = 0
    return wrong.reshape(right.shape)


ERRORS = (scaled, wrong_row, wrong_tile, codes_low, smallest_zeroed)


class Saboteur:
    """Runs programs on the evaluator, and spoils one output of one of them."""

    def __init__(self, victim):
        self.victim, self.error, self.output, self.changed = victim, None, None, False

    def __call__(self, program, inputs):
        results = program.run_flat(inputs)
        if program is self.victim and self.error:
            tensors = results if self.output.kind == "result" else inputs
            right = to_numpy(tensors[self.output.position])
            wrong = self.error(right)
            self.changed = not np.array_equal(wrong.astype(float), right.astype(float), True)
            right[...] = wrong
        return results


def trials(chain, data):
    """Yields what was tried, whether on a bounded output, and whether the check was right.

    Each error goes into one output at a time, so that no other output gives it away.
    """
    original, arguments = capture(chain, data)
    optimized, inputs = original.optimize("always"), original.all_inputs(arguments)
    saboteur = Saboteur(optimized)
    reference = Reference(original, saboteur, inputs)
    is_bounded = not all(each.exact for each in optimized.guarantees)
    yield "true_result", is_bounded, not reference.mismatches(optimized, every_stage=True)
    for values in kinds_of_values(original.parameters, may_take_indices(optimized)):
        seeded = with_random_floats(original.parameters, inputs, values)
        found = Reference(original, saboteur, seeded).mismatches(optimized, every_stage=True)
        yield "true_result", is_bounded, not found
    for output, error in itertools.product(optimized.guarantees, ERRORS):
        saboteur.output, saboteur.error = output, error
        found = reference.mismatches(optimized)
        if saboteur.changed:
            yield error.__name__, not output.exact, bool(found)


def main():
    parser = argparse.ArgumentParser(prog="python -m planted_errors", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    chains, options = parse_with_chains(parser)
    tried, right = Counter(), Counter()
    for chain in chains:
        for m in options.m:
            data = Inputs(m, options.n, options.k, seed=options.seed)
            for name, is_bounded, is_right in trials(chain, data):
                tried[name, is_bounded] += 1
                right[name, is_bounded] += is_right
                if not is_right:
                    print(f"MISJUDGED {name} in {chain.name}, M = {m}")
    print(f"{'judged rightly':16} {'bounded':>12} {'exact':>12}")
    for name in ("true_result", *(error.__name__ for error in ERRORS)):
        counts = (f"{right[name, each]} of {tried[name, each]}" for each in (True, False))
        print(f"{name:16}", *(f"{each:>12}" for each in counts))
    return int(right.total() != tried.total())


if __name__ == "__main__":
    sys.exit(main())
