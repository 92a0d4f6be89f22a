"""Lets a scan's kernels read each layer's weights where they lie. XLA would copy them out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core


def with_stacks_indexed(scan: Any, stays_sliced: Callable[[Any], bool]) -> Any:
    """A jaxpr that does the same, and whose body slices the stacks itself. None if there are none.

    `stays_sliced` says of a stack's type whether XLA's slice is wanted.
    """
    given = scan.params
    if "num_consts" not in given or not isinstance(given["length"], int):
        return None
    consts, first = given["num_consts"], given["num_consts"] + given["num_carry"]
    avals = [atom.aval for atom in scan.invars]
    stacks = range(first, len(avals))
    indexed = [n for n in stacks if avals[n].ndim > 1 and not stays_sliced(avals[n])]
    if not indexed or not given["length"]:
        return None

    def function(*arrays: Any) -> list[Any]:
        def body(carry: list[Any], step: Any) -> Any:
            index, sliced = step
            for n in indexed:
                sliced[n] = lax.dynamic_index_in_dim(
                    arrays[n], index, 0, False, allow_negative_indices=False
                )
            inputs = *arrays[:consts], *carry, *(sliced[n] for n in stacks)
            results = core.jaxpr_as_fun(given["jaxpr"])(*inputs)
            return list(results[: len(carry)]), results[len(carry) :]

        steps = (
            lax.iota("int32", given["length"]),
            {n: arrays[n] for n in stacks if n not in indexed},
        )
        options = {name: given[name] for name in ("reverse", "unroll")}
        carry, ys = lax.scan(body, list(arrays[consts:first]), steps, **options)
        return [*carry, *ys]

    return jax.make_jaxpr(function)(*avals)
