"""`opt_fuse.describe_op`: let a native operator merge, once it has matched its description."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from opt_fuse.frontends.capture import on_device
from opt_fuse.frontends.capture.descriptions import DESCRIPTIONS, note_change
from opt_fuse.frontends.torch_internals import (
    CustomOperator,
    OpOverload,
    OpOverloadPacket,
    custom_operator,
    storage_id,
)
from opt_fuse.runtime.arguments import Parameters, to_numpy
from opt_fuse.runtime.checking import torch_data
from opt_fuse.runtime.checking.compare import Guarantee, compare
from opt_fuse.runtime.checking.differences import unequal
from opt_fuse.runtime.checking.seeded import kinds_of_values
from opt_fuse.runtime.disk_cache import optimize_cached
from opt_fuse.runtime.program import Program, capture
from opt_fuse.runtime.torch.calls import whole_storage
from opt_fuse.runtime.torch.eager import evaluate_launches
from opt_fuse.runtime.torch.replays import bucket
from opt_fuse.support.caches import BoundedCache
from opt_fuse.support.nesting import leaves, map_leaves
from opt_fuse.targets.gpus import Gpu

Function = TypeVar("Function", bound=Callable[..., Any])
_Call = Callable[..., Any]
"""Takes the different tensors among an operator's arguments."""
_FEW_ELEMENTS = 8


def describe_op(operator: Any, function: Function) -> Function:
    """Say that `function`, in torch or Triton, computes what a native operator does.

    It takes the operator's arguments, makes the same writes and returns the same results. It must
    depend on its arguments alone. The first use checks it against the operator.
    """
    if isinstance(operator, OpOverloadPacket) and len(names := operator.overloads()) > 1:
        raise ValueError(f"{operator} has the overloads {', '.join(names)}: name one of them")
    if not isinstance(operator, OpOverload | OpOverloadPacket | CustomOperator):
        raise TypeError(f"describe_op takes an operator, as torch.ops.ns.name, not {operator!r}")
    if (overload := custom_operator(operator)) is None or "c10d" in overload.namespace:
        raise ValueError(f"{operator} is one of torch's own operators, and takes no description")
    if not callable(function):
        raise TypeError(f"the description of {overload} must be a function, not {function!r}")
    DESCRIPTIONS[overload] = _Description(overload, function)
    note_change()
    return function


class _Checking(threading.local):
    is_running = False


class _Description:
    def __init__(self, operator: Any, function: Callable[..., Any]) -> None:
        self.operator, self.function = operator, function
        self.fault: str | None = None
        self._matched: BoundedCache[bool] = BoundedCache(1024)
        self._checking = _Checking()

    def is_checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return bool(self._matched.get(_kind_of(args, kwargs)))

    def check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu, unfilled: Collection[int]
    ) -> None:
        tensors = list({id(each): each for each in leaves((args, kwargs), torch.Tensor)}.values())

        def call(function: Callable[..., Any], *given: torch.Tensor) -> Any:
            others = dict(zip(map(id, tensors), given, strict=True))
            new_args, new_kwargs = map_leaves(lambda it: others.get(id(it), it), (args, kwargs))
            return function(*new_args, **new_kwargs)

        real, described = (functools.partial(call, it) for it in (self.operator, self.function))
        empty = [position for position, each in enumerate(tensors) if id(each) in unfilled]
        if self._checking.is_running:
            return  # The description calls the operator, which is then the real one.
        self._checking.is_running = True
        try:
            fault = _first_difference(real, described, tensors, empty, gpu)
        except _OperatorFailed as error:
            cause, fault = error.__cause__, None
            if not isinstance(cause, NotImplementedError):
                self._warn(f"is not used here, since the operator fails on a trial: {cause}")
                return
            # The operator has no other result to give. Its own device has a check of its own.
            self._warn(f"is used unchecked, since the operator does not run on {tensors[0].device}")
        except Exception as error:
            fault = f"fails with {type(error).__name__}: {error}"
        finally:
            self._checking.is_running = False
        if fault is None:
            self._matched.put(_kind_of(args, kwargs), True)
        else:
            self.fault = f"the description of {self.operator} {fault}"
            note_change()

    def _warn(self, what: str) -> None:
        warnings.warn(f"the description of {self.operator} {what}", stacklevel=1)


class _OperatorFailed(Exception):
    """The operator itself raised."""


def _kind_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    def rough(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        sizes = [*map(bucket, value.shape[:-1]), *value.shape[-1:]]
        order = sorted((n for n in range(value.ndim) if value.size(n) > 1), key=value.stride)
        return value.dtype, value.device, sizes, value.is_contiguous(), order, value.stride()[-1:]

    shared = _aliases(leaves((args, kwargs), torch.Tensor))
    return repr(map_leaves(rough, (args, kwargs))), *shared


def _first_difference(
    real: _Call, described: _Call, tensors: list[torch.Tensor], empty: list[int], gpu: Gpu
) -> str | None:
    program = capture(described, *tensors, target=gpu.name)
    if program.captured:
        return "uses a tensor that it is not given"
    if not tensors:
        return "cannot be checked, since the operator takes no tensor"
    if tensors[0].is_meta:
        raise _OperatorFailed from NotImplementedError()
    parameters, device = program.parameters, tensors[0].device
    everything = range(len(tensors))
    given = torch_data.copied_inputs(parameters, tensors, empty)
    for position in empty:
        whole_storage(given[position]).zero_()
    promises = _guarantees(program)
    for data, inputs in _trials(parameters, given):
        theirs, ours = (torch_data.copied_inputs(parameters, inputs, everything) for _ in range(2))
        with _running(device, gpu):
            try:
                wanted = real(*theirs)
            except Exception as error:
                if inputs is given:
                    raise _OperatorFailed from error
                continue
            got = described(*ours)
        expected, actual = _outputs(wanted, theirs), _outputs(got, ours)
        if _aliases(expected.values()) != _aliases(actual.values()):
            return "returns other tensors than the operator, or other views of its arguments"
        if (numbers := leaves(got, (int, float))) != leaves(wanted, (int, float)):
            return f"returns the numbers {numbers}, which are not the operator's"
        for key, tensor in expected.items():
            promise = promises.get(key) or Guarantee(*key)
            if found := _difference(tensor, actual[key], promise):
                return f"differs from the operator on {data}, in {found}"
    return None


def _difference(expected: torch.Tensor, actual: torch.Tensor, promise: Guarantee) -> str | None:
    arrays, name = (to_numpy(expected), to_numpy(actual)), f"{promise.kind} {promise.position}"
    if found := compare(*arrays, promise):
        return str(found)
    strides = zip(expected.shape, expected.stride(), actual.stride(), strict=True)
    if any(size > 1 and one != other for size, one, other in strides):
        return f"{name}: its strides are {actual.stride()}, not {expected.stride()}"
    # The bound leaves room for a like formula, but f32's errors seldom move a narrower result.
    is_narrow = expected.itemsize <= 2 and not any("dot" in each for each in promise.reasons)
    moved = int(unequal(*arrays).sum())
    if is_narrow and moved > max(_FEW_ELEMENTS, expected.numel() // 4):
        return f"{name}: {moved} of {expected.numel()} elements, which is more than rounding moves"
    return None


def _guarantees(program: Program) -> dict[tuple[str, int], Guarantee]:
    """A native kernel has the freedom that ours would have, such as the order of a sum."""
    fused = optimize_cached(program, fusion="always")
    return {(each.kind, each.position): each for each in fused.guarantees}


def _trials(
    parameters: Parameters, given: list[torch.Tensor]
) -> Iterator[tuple[str, list[torch.Tensor]]]:
    yield "its arguments", given
    codes = [n for n, each in enumerate(given) if each.dtype in (torch.int8, torch.uint8)]
    for values in kinds_of_values(parameters, indices=True):
        seeded = torch_data.with_random_floats(parameters, given, values)
        seeded = torch_data.copied_inputs(parameters, seeded, codes)
        for position in codes:
            generator = torch.Generator(seeded[position].device).manual_seed(position)
            whole_storage(seeded[position]).random_(generator=generator)
        yield "random values" if values == "normal values" else values, seeded


@contextlib.contextmanager
def _running(device: torch.device, gpu: Gpu) -> Iterator[None]:
    if device.type == "cuda":
        with on_device(device):
            yield
    else:
        with evaluate_launches(gpu.name, device):
            yield


def _outputs(result: Any, inputs: Sequence[torch.Tensor]) -> dict[Any, torch.Tensor]:
    arguments = {("argument", n): each for n, each in enumerate(inputs)}
    return arguments | {("result", n): each for n, each in enumerate(leaves(result, torch.Tensor))}


def _aliases(tensors: Iterable[torch.Tensor]) -> list[int]:
    """For each tensor, the first that shares its memory."""
    storages = [storage_id(each.untyped_storage()) for each in tensors]
    return [storages.index(each) for each in storages]
