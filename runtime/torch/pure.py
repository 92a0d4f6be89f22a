"""Replay a function that depends on its arguments alone, without running its Python."""

from __future__ import annotations

import gc
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opt_fuse.frontends.capture.recorder import written_by
from opt_fuse.frontends.capture.segments import Segment
from opt_fuse.frontends.capture.trace import Buffer, Ref, TracedLaunch, identity, is_plain_tensor
from opt_fuse.frontends.torch_internals import storage_id
from opt_fuse.runtime.torch.calls import view_from
from opt_fuse.runtime.torch.lazy import LazyCall
from opt_fuse.runtime.torch.options import Place
from opt_fuse.runtime.torch.replays import Replay
from opt_fuse.runtime.torch.signatures import MISS, Signature, Unsignable, is_constant
from opt_fuse.support.caches import BoundedCache
from opt_fuse.support.nesting import leaves, map_leaves

Entry = Callable[..., Any]
"""Takes the arguments and the keywords. Gives the function's result, or `MISS`."""
_Tensor = torch.Tensor
_KEYED = (int, str, float)
_CLOSURE_DEPTH, _CLOSURE_WIDTH = 10, 2000


def _never(args: Any, kwargs: Any) -> Any:
    return MISS


class Entries:
    """The recorded calls of one function, by signature."""

    def __init__(self, capacity: int, variables: Collection[int] = ()) -> None:
        self.recent: Entry = _never
        """Try this first: most calls are like the one before."""
        self._variables = variables
        self._capacity = capacity
        self._alike: BoundedCache[tuple[Entry, ...]] = BoundedCache(capacity, len)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result, or `MISS` if no call like this one was recorded."""
        for entry in self._alike.get(self._key(args, kwargs)) or ():
            if (result := entry(args, kwargs)) is not MISS:
                self.recent = entry
                return result
        return MISS

    def add(
        self,
        signature: Signature,
        segment: Segment,
        replay: Replay | None,
        place: Place,
        result: Any,
    ) -> None:
        """Repeat a finished call from now on. Raises `Unsignable` if that cannot be done."""
        if replay is None or replay.fault or replay.is_idle:
            raise Unsignable("it has no program")
        entry = _Writer(signature, segment, replay).write(place, result)
        if entry(signature.args, signature.kwargs, False) is MISS:
            raise Unsignable("it changes its arguments")
        self._put(signature, entry)

    def add_unfused(self, signature: Signature, place: Place, function: Callable[..., Any]) -> None:
        signature.finish(place)
        signature.source.line(f"return {signature.refer(function)}(*args, **kwargs)")
        self._put(signature, signature.source.function())

    def _put(self, signature: Signature, entry: Entry) -> None:
        key = self._key(signature.args, signature.kwargs)
        self._alike.put(key, (entry, *(self._alike.get(key) or ()))[: self._capacity])
        self.recent = entry

    def _key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
        """Cheap and rough."""
        key = []
        for position, value in enumerate((*args, *kwargs.values()) if kwargs else args):
            while type(value) in (list, tuple) and value:
                value = value[0]
            if isinstance(value, _Tensor) and not value.is_nested:
                key.append(value.shape)
            elif type(value) in _KEYED and value == value and position not in self._variables:
                key.append(value)
        return tuple(key)


def reaches(function: Callable[..., Any], tensors: Iterable[torch.Tensor]) -> bool:
    """Whether one of these is near in a function's closure, or in the globals that it names."""
    wanted, level = set(map(id, tensors)), [function]
    seen: set[int] = set()
    for _ in range(_CLOSURE_DEPTH):
        level = [each for each in level if id(each) not in seen][:_CLOSURE_WIDTH]
        seen.update(map(id, level))
        level = [found for each in level for found in _held_by(each)]
    return not wanted.isdisjoint(seen)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [value.__closure__, value.__defaults__, *named]
    return [] if isinstance(value, types.ModuleType | type | _Tensor) else gc.get_referents(value)


def only_replay(call: LazyCall) -> tuple[Segment, Replay | None]:
    """Raises `Unsignable` unless the whole of a call was one segment."""
    if call.cuts or len(call.played) != 1:
        raise Unsignable("it has ordered steps")
    return call.played[0]


@dataclass(frozen=True)
class _Slot:
    position: int


class _Writer:
    def __init__(self, signature: Signature, segment: Segment, replay: Replay) -> None:
        self.signature, self.segment, self.replay = signature, segment, replay
        self.source, self.refer = signature.source, signature.refer
        self.names = {identity(each): name for name, each in signature.tensors.items()}
        self.outputs = {storage_id(each.storage): n for n, each in enumerate(segment.outputs)}
        self.returned: set[int] = set()

    def write(self, place: Place, result: Any) -> Entry:
        signature, source, trace = self.signature, self.source, self.segment.trace
        operands = [self.input(buffer) for buffer in self.segment.inputs]
        if self.segment.variables:
            operands.append(f"[{', '.join(self.variables())}]")
        for getter in trace.settings:
            signature.require(f"{self.refer(getter)}() == {self.refer(getter())}")
        for name, tensor in signature.tensors.items() if trace.depends_on_offsets else ():
            signature.require(f"{name}.storage_offset() == {tensor.storage_offset()}")
        returned = self.result(result)
        if len(self.returned) < len(self.outputs):
            raise Unsignable("it keeps a tensor that it makes")
        signature.finish(place)
        source.line(f"outputs = {self.refer(self.replay.run)}({', '.join(operands)})")
        for name in self.changed_in_place():  # Autograd checks these against what it saved.
            source.line(f"{self.refer(torch.autograd.graph.increment_version)}({name})")
        source.line(f"return {returned}")
        return source.function()

    def input(self, buffer: Buffer) -> str:
        whole = buffer.whole
        if (name := self.names.get(whole.identity)) is None:
            if not self.signature.looks_inside:
                raise Unsignable("it uses a tensor that it is not given")
            # A pure function promises that one from its closure is the same in every call.
            name = self.names[whole.identity] = self.refer(tensor := whole.tensor())
            self.signature.tensor(name, tensor)
        return f"{self.refer(torch.view_as_real)}({name})" if whole.dtype.is_complex else name

    def changed_in_place(self) -> set[str]:
        ops = (op for op in self.segment.trace.ops if not isinstance(op, TracedLaunch))
        buffers = {ref.buffer for op in ops for ref in written_by(op)}
        return {self.names[it.whole.identity] for it in self.segment.inputs if it in buffers}

    def variables(self) -> list[str]:
        texts = []
        for number, variable in enumerate(self.segment.variables):
            texts.append(
                str(variable.value) if variable.origin is None else f"args[{variable.origin}]"
            )
            if number in self.replay.pinned:
                self.signature.require(f"{texts[-1]} == {variable.value}")
        return texts

    def result(self, result: Any) -> str:
        if isinstance(result, _Tensor):
            return self.tensor(result)
        found = {id(each): each for each in leaves(result, _Tensor)}
        texts = [self.tensor(each) for each in found.values()]
        if type(result) is tuple and list(map(id, result)) == list(found):
            return f"({''.join(text + ', ' for text in texts)})"
        if not all(isinstance(each, _Tensor) or is_constant(each) for each in leaves(result)):
            raise Unsignable("it returns an object")
        slots = {key: _Slot(position) for position, key in enumerate(found)}
        template = map_leaves(lambda leaf: slots.get(id(leaf), leaf), result)

        def assemble(*tensors: torch.Tensor) -> Any:
            def fill(leaf: Any) -> Any:
                return tensors[leaf.position] if isinstance(leaf, _Slot) else leaf

            return map_leaves(fill, template, _Slot)

        return f"{self.refer(assemble)}({', '.join(texts)})"

    def tensor(self, tensor: torch.Tensor) -> str:
        """An expression for a tensor of the result."""
        for name, given in self.signature.tensors.items():
            if given is tensor:
                return name
        if type(tensor) is not _Tensor or not is_plain_tensor(tensor) or vars(tensor):
            raise Unsignable("it returns a tensor that is not a plain one")
        storage = tensor.untyped_storage()
        ref = Ref.of(Buffer(storage), tensor)
        if (position := self.outputs.get(storage_id(storage))) is not None:
            self.returned.add(position)
            return self.view(
                f"outputs[{position}]", self.segment.outputs[position].extent.real, ref
            )
        for name, given in self.signature.tensors.items():
            whole = Ref.of(Buffer(given.untyped_storage()), given)
            is_inside = whole.offset <= ref.offset <= whole.offset + whole.bytes - ref.bytes
            if is_inside and storage_id(whole.buffer.storage) == storage_id(storage):
                return self.view(name, whole, ref, is_new=True)
        raise Unsignable("it returns a tensor that it is not given")

    def view(self, base: str, whole: Ref, ref: Ref, is_new: bool = False) -> str:
        if whole.identity == ref.identity and not is_new:
            return base
        if whole.dtype == ref.dtype:  # Autograd then knows it for a view.
            start = f"{base}.storage_offset() + {(ref.offset - whole.offset) // ref.dtype.itemsize}"
            return f"{base}.as_strided({self.refer(ref.shape)}, {self.refer(ref.strides)}, {start})"
        layout = ref.offset - whole.offset, ref.dtype, ref.shape, ref.strides
        return f"{self.refer(view_from)}({base}, {', '.join(map(self.refer, layout))})"
