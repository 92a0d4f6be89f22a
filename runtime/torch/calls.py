"""Run the torch operators that a program holds between its launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.dialects_ext.numerics.formats import Format
from opt_fuse.frontends import collectives
from opt_fuse.frontends.torch_internals import OpOverload, no_autocast, result_slots
from opt_fuse.runtime.arguments import as_complex, as_real
from opt_fuse.runtime.host_plan import TorchStep
from opt_fuse.support import nesting
from opt_fuse.support.errors import InvalidProgram

_TOUCH_FILES = ("aten.from_file.", "aten.save.")


def torch_dtype(element: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, element.torch_name)
    return dtype


def view_from(
    base: torch.Tensor,
    offset: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    """A tensor on the storage of `base` that starts `offset` bytes after its first element."""
    start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


def bytes_from(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return view_from(tensor, 0, torch.uint8, (count,), (1,))


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    """All the bytes of a tensor's storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def copied_storage(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of `whole_storage` that is aligned as that is."""
    whole = whole_storage(tensor)
    skipped = whole.data_ptr() % ALIGNMENT
    return whole.new_empty(skipped + len(whole))[skipped:].copy_(whole)


def operator_of(step: TorchStep) -> Any:
    name = step.operator
    namespace, packet, overload = name.split(".")
    found = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    if not isinstance(found, OpOverload) or name.startswith(_TOUCH_FILES):
        message = f"{name} is not an operator on tensors; import the library that defines it first"
        raise InvalidProgram(message, step.where)
    return found


def untagged(tag: str, value: Any) -> Any:
    """An operator's argument that a program holds in another form."""
    return as_complex(value) if tag == "complex" else collectives.argument_named(tag, value)


def receiver(step: TorchStep) -> Callable[[Any], dict[int, torch.Tensor]]:
    """A function from what an operator returned to the results that are used, by operand.

    It waits for a collective. It holds nothing of the program's module.
    """
    name, where, count = step.operator, step.where, len(step.results)
    is_collective = collectives.is_collective(name)
    wanted = [
        (slot, position, step.views[position].shape, torch_dtype(step.views[position].format))
        for slot, position in enumerate(step.results)
        if position is not None
    ]

    def receive(returned: Any) -> dict[int, torch.Tensor]:
        if is_collective:
            collectives.wait_for(name, returned)
        outputs, found = result_slots(returned), {}
        if len(outputs) != count:  # Format 1 has no entry for a result that was None.
            outputs = [each for each in outputs if each is not None]
        for slot, position, shape, dtype in wanted:
            found[position] = real = as_real(outputs[slot]) if len(outputs) == count else None
            if real is None or real.shape != shape or real.dtype != dtype:
                given = real if real is None else f"{real.dtype}{list(real.shape)}"
                message = f"{name} gave {given}, and its meta kernel gives {dtype}{list(shape)}"
                raise InvalidProgram(message, where)
        return found

    return receive


def run_torch_step(step: TorchStep, arrays: Sequence[np.ndarray[Any, Any]]) -> None:
    """Run on NumPy arrays, one for each operand, and change those that the step writes."""
    operator = operator_of(step)
    operands = [
        torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(view.format))
        for array, view in zip(arrays, step.views.values(), strict=True)
    ]

    def decoded(data: Any) -> Any:
        return nesting.decode(data, operands.__getitem__, torch.device("cpu"), untagged)

    kwargs = {name: decoded(data) for name, data in step.kwargs.items()}
    try:
        with torch.no_grad(), no_autocast():
            outputs = receiver(step)(operator(*decoded(step.args), **kwargs))
            for position, output in outputs.items():
                operands[position].copy_(output)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidProgram(f"{operator} failed: {reason}", step.where) from error
