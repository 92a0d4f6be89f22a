"""What a torch operator does, found without running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opt_fuse.frontends.torch_internals import schema_of, storage_id
from opt_fuse.support.nesting import leaves, map_leaves

ALLOCATIONS = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_FILLS: dict[str, Callable[[Sequence[Any]], Any]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero_"), lambda args: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda args: 1),
    **dict.fromkeys(("full", "full_like", "fill_"), lambda args: args[1]),
    "new_full": lambda args: args[2],
}


def aten_name(operator: Any) -> str:
    """The operator's name without its overload, or "" if it is not one of torch's own."""
    return str(operator.overloadpacket.__name__) if operator.namespace == "aten" else ""


def fill_value(operator: Any, args: Sequence[Any], dtype: torch.dtype) -> int | float | None:
    """The number with which the operator fills its result, if it is exact in that type."""
    find = _FILLS.get(aten_name(operator))
    value = find(args) if find else None
    if not isinstance(value, int | float) or abs(value) >= 2**63:
        return None
    return value if torch.tensor(value, dtype=torch.float64).to(dtype).item() == value else None


def mutated_tensors(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.Tensor]:
    """The arguments that the operator's schema says it writes."""
    given = _by_name(operator, args, kwargs)
    written = [given.get(each.name) for each in schema_of(operator).arguments if each.is_write]
    return leaves(written, torch.Tensor)


def draws_random_numbers(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    # Attention is tagged as random for the sake of its dropout, which inference does not use.
    is_tagged = torch.Tag.nondeterministic_seeded in operator.tags
    return is_tagged and _by_name(operator, args, kwargs).get("dropout_p") != 0


def _by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in schema_of(operator).arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


class MetaRun:
    """An operator run on meta twins of its tensors: the layouts of its results, and no values."""

    def __init__(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.result = operator(*map_leaves(self._twin, args), **map_leaves(self._twin, kwargs))

    def _twin(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("meta")
        if not isinstance(value, torch.Tensor):
            return value
        storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device="meta")
        twin = torch.empty(0, dtype=value.dtype, device="meta")
        twin.set_(storage, value.storage_offset(), value.shape, value.stride())
        self._originals[storage_id(storage)] = (value, twin)
        return twin

    def aliased(self, result: torch.Tensor) -> torch.Tensor | None:
        """The argument whose memory a result shares."""
        pair = self._originals.get(storage_id(result.untyped_storage()))
        return pair[0] if pair else None

    def resized(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The `out=` arguments that the operator gave another shape, each with its twin."""
        return [pair for pair in self._originals.values() if pair[0].shape != pair[1].shape]
