"""The list of chains."""

from collections.abc import Callable
from dataclasses import dataclass

from corpus.inputs import Inputs


@dataclass(frozen=True)
class Chain:
    name: str
    packages: tuple[str, ...]
    build: Callable[[Inputs], tuple[Callable, tuple]]
    """Imports the packages, and returns a function and its arguments."""


CHAINS: dict[str, Chain] = {}


def chain(*packages):
    def register(build):
        name = build.__name__.replace("_", "-")
        CHAINS[name] = Chain(name, packages, build)
        return build

    return register
