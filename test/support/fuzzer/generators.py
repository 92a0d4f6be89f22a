"""The generators by name. A case records the name, so that it replays with no other flag.

A generated program has `source()`, `hazards`, `suits(target)`, `broken_promise(original,
optimized)`, `is_checked_in_eager`, and `arguments` and `results` whose `buffer` says what their
values depend on.
"""

from fuzzer import chains, grammar, mixed, projections, routing

GENERATORS = {
    "layers": chains.generate,
    "grammar": grammar.generate,
    "mixed": mixed.generate,
    "projections": projections.generate,
    "routing": routing.generate,
}


def generate(choices):
    return GENERATORS[choices.given("generator", *GENERATORS)](choices)
