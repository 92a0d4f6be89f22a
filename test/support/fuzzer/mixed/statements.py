"""Lines of torch in a program's host function, and what is then known of their results."""

import re
import warnings

import torch

from fuzzer.source import Buffer, Matrix

_NAMES = {"torch": torch, "F": torch.nn.functional}


def run(program, template, reorders=False, sums=False, writes=None, indices=None, **operands):
    """Add a line that gives a matrix, and return that. None if eager refuses the operands.

    `reorders` says that eager's bits cannot be matched, and `sums` that they can be only because
    of the data. `writes` is the matrix that the line changes in place, and `indices` is one that
    it indexes by.
    """
    used = {name: operands[name] for name in re.findall(r"{(\w+)}", template)}
    matrices = [each for each in used.values() if isinstance(each, Matrix)]
    text = template.format(**{name: getattr(each, "name", each) for name, each in used.items()})
    memories = {
        each.buffer: torch.ones(8 * each.buffer.size, dtype=torch.uint8) for each in matrices
    }
    if indices:
        memories[indices.buffer].zero_()
    stand_ins = {each.name: _stand_in(each, memories[each.buffer]) for each in matrices}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            result = eval(text, _NAMES | stand_ins)
    except (RuntimeError, TypeError, ValueError, IndexError, UserWarning):
        return None
    if result.dim() != 2 or not result.numel():
        return None
    name, address = program.fresh("t"), result.untyped_storage().data_ptr()
    program.host.append(f"{name} = {text}")
    buffer = next((b for b, memory in memories.items() if memory.data_ptr() == address), None)
    is_view = buffer is not None and writes is None
    if buffer is None:
        buffer = Buffer(
            program.fresh("memory"), result.untyped_storage().nbytes() // result.itemsize
        )
        program.host.append(f"{buffer.name} = {name}.as_strided(({buffer.size},), (1,), 0)")
    if not is_view:
        buffer.reordered |= reorders or any(each.buffer.reordered for each in matrices)
        buffer.may_be_bounded |= (
            reorders or sums or any(each.buffer.may_be_bounded for each in matrices)
        )
        buffer.small = buffer.paired = False
    dtype = str(result.dtype).removeprefix("torch.")
    return Matrix(
        name, buffer, dtype, tuple(result.shape), result.stride(), result.storage_offset()
    )


def _stand_in(matrix, memory):
    elements = memory.view(getattr(torch, matrix.dtype))
    return elements.as_strided(matrix.shape, matrix.strides, matrix.offset)
