"""The generators by name. A case records the name, so that it replays with no other flag.

A generated program has `source()`, `hazards`, `suits(target)`, `broken_promise(original,
optimized)`, and `arguments` and `results` whose `buffer` says what their values depend on.
"""

from fuzzer import chains, grammar, projections

GENERATORS = {
    "layers": chains.generate,
    "grammar": grammar.generate,
    "projections": projections.generate,
}


def generate(choices):
    return GENERATORS[choices.given("generator", *GENERATORS)](choices)
