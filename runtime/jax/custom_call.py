"""One launch as one XLA custom call, whose attributes hold everything that it takes.

Kernel parameter `n` is the number `values[n]` where `buffers[n]` is -1. Otherwise it points that
many bytes into a buffer of the call, counting the operands first and then the results.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.timing_ops import DEPENDENT
from opt_fuse.passes.analysis.launch_order import Preamble, preamble_of
from opt_fuse.runtime.host_plan import LaunchStep, Scalar
from opt_fuse.runtime.xla_calls import is_packed
from opt_fuse.targets.compile import CompileError, compile_kernel
from opt_fuse.targets.gpus import Gpu

LAUNCH_CALL = "opt_fuse_launch"
EVALUATE_CALL = "opt_fuse_evaluate"
CALL_FORMAT = 2
"""The version of a launch's attributes. Format 2 adds `dependent` to format 1, which still runs."""
EVALUATE_FORMAT = 1

NUMBER = -1


@dataclass(frozen=True)
class Call:
    """A launch, with its memory as JAX arrays."""

    launch: LaunchStep
    operands: Sequence[Any]
    results: Sequence[Any]
    """The shape and type of each array that the kernel writes."""
    aliases: dict[int, int]
    """The result that takes over each operand whose old contents matter."""
    buffers: Sequence[int]
    layouts: Sequence[Sequence[int] | None] | None = None
    """For each operand that is not row-major, its axes from slowest to fastest."""

    def evaluate(self) -> Sequence[Any]:
        """Trace the call for the CPU."""
        results = range(len(self.results))
        description = {
            "version": EVALUATE_FORMAT,
            "name": self.launch.name,
            "target": get_attribute(self.launch.kernel.parent.operation, "fuse.target", ""),
            "grid": self.launch.grid,
            "buffers": self.buffers,
            "values": self._values(lambda scalar: scalar.number),
            "bytes": [bytes_of(array) for array in (*self.operands, *self.results)],
            "defined": [True] * len(self.operands) + [n in self.aliases.values() for n in results],
        }
        text = self.launch.kernel.get_asm(enable_debug_info=True, use_local_scope=True)
        return self._trace(EVALUATE_CALL, [], call=json.dumps(description), kernel=text)

    def launch_on(self, gpu: Gpu) -> Sequence[Any]:
        """Compile the kernel, and trace the call for a GPU."""
        compiled = compile_kernel(self.launch.kernel, gpu, self.launch.options)
        if compiled.excess:
            raise CompileError(f"@{self.launch.name} {compiled.excess}")
        metadata, binary = compiled.kernel.metadata, bytes(compiled.kernel.kernel)
        buffers, values = list(self.buffers), self._values(_bits)
        # Triton ends every kernel's parameters with these two. XLA allocates them, as results
        # that nothing reads, because a handler must not allocate inside a command buffer.
        scratch: list[Any] = []
        blocks = math.prod(self.launch.grid) * metadata.num_ctas
        for kind in ("global", "profile"):
            size = blocks * (getattr(metadata, f"{kind}_scratch_size", 0) or 0)
            buffers.append(
                len(self.operands) + len(self.results) + len(scratch) if size else NUMBER
            )
            values.append(0)
            scratch += [jax.ShapeDtypeStruct((size,), np.uint8)] if size else []
        # XLA chooses what runs on either side, so the kernel must do nothing before its wait.
        waits_first = preamble_of(self.launch.kernel) == Preamble()
        identity = f"{metadata.name} {metadata.shared} {metadata.num_ctas}".encode() + binary
        return self._trace(
            LAUNCH_CALL,
            scratch,
            version=np.int64(CALL_FORMAT),
            name=metadata.name,
            target=gpu.arch.name,
            binary=binary,
            digest=hashlib.sha256(identity).hexdigest(),
            grid=np.array(self.launch.grid, np.int64),
            threads=np.int64(metadata.num_warps * gpu.arch.warp_size),
            shared_bytes=np.int64(metadata.shared),
            cluster=np.int64(metadata.num_ctas),
            cooperative=np.int64(metadata.launch_cooperative_grid),
            dependent=np.int64(getattr(metadata, DEPENDENT, False) and waits_first),
            buffers=np.array(buffers, np.int64),
            values=np.array(values, np.int64),
        )

    def _values(self, of_scalar: Callable[[Scalar], int | float]) -> list[int | float]:
        return [
            of_scalar(each) if isinstance(each, Scalar) else self.launch.views[position].offset
            for position, each in enumerate(self.launch.arguments)
        ]

    def _trace(self, handler: str, scratch: Sequence[Any], /, **attributes: Any) -> Sequence[Any]:
        call = jax.ffi.ffi_call(
            handler,
            [*self.results, *scratch],
            input_layouts=self.layouts,
            input_output_aliases=self.aliases,
        )
        return list(call(*self.operands, **attributes))[: len(self.results)]


def bytes_of(array: Any) -> int:
    """The size of an array's buffer. XLA packs 4-bit integers two to a byte."""
    count = int(math.prod(array.shape))
    return (count + 1) // 2 if is_packed(array.dtype) else count * int(array.dtype.itemsize)


def _bits(scalar: Scalar) -> int:
    """A scalar parameter, in the first bytes of an i64."""
    data = np.asarray(scalar.number).astype(scalar.format.numpy).tobytes()
    return int.from_bytes(data.ljust(8, b"\0"), "little", signed=True)
