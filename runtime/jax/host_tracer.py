"""Traces a host function as JAX ops, with a custom call for each launch."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.builder import get_attribute, python_value
from opt_fuse.dialects_ext.effects import effects_of
from opt_fuse.dialects_ext.host import ALIGNMENT, PACKED, Launch, Storage, View, kernels_of
from opt_fuse.dialects_ext.host_ops import data_of
from opt_fuse.dialects_ext.stablehlo import XLA_OP
from opt_fuse.runtime.arguments import memory_view
from opt_fuse.runtime.host_evaluator import PASSIVE_OPS, cannot_run
from opt_fuse.runtime.jax.buffers import Buffers, spec_of
from opt_fuse.runtime.jax.custom_call import NUMBER, Call, is_packed
from opt_fuse.runtime.jax.xla_ops import signature, spec_of_tensor, trace_xla_op
from opt_fuse.runtime.program import Program
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.gpus import Gpu, gpu_named

XlaRunner = Callable[[ir.Operation, Sequence[Any]], Sequence[Any]]


class UnsupportedInJax(OptFuseError):
    """A program relies on something that a JAX function cannot express."""


class HostTracer:
    """A program as a pure function: it returns its results, then the arguments that it writes."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._host = host = program.host
        with program.lock, host.module.context:
            parameters = program.parameters
            self._kernels = kernels_of(host.module)
            self._arguments = parameters.views
            self._outputs = [memory_view(host, value) for value in host.results]
            self.argument_specs = self._specs("arg_attrs", self._arguments)
            self.output_specs = self._specs("res_attrs", self._outputs)
            for position in parameters.written:
                if self._arguments[position] not in self._outputs:
                    self._outputs.append(self._arguments[position])
                    self.output_specs.append(self.argument_specs[position])
            self._refuse_the_inexpressible()

    def _specs(self, attribute: str, views: Sequence[View]) -> list[Any]:
        attributes = get_attribute(self._host.op, attribute) or [{}] * len(views)
        return [
            spec_of_tensor(python_value(own[PACKED]).value) if PACKED in own else spec_of(view)
            for view, own in zip(views, attributes, strict=True)
        ]

    def _refuse_the_inexpressible(self) -> None:
        if len({view.storage for view in self._arguments}) < len(self._arguments):
            raise UnsupportedInJax(
                "the program was captured with arguments that share memory, which JAX arrays "
                "never do; capture it with separate tensors"
            )
        for op in self._host.ops:
            views = [view for value in op.operands if (view := self._host.view(value))]
            fault = None
            if op.name == "fuse.descriptor":
                fault = "a tensor descriptor made on the host; make it in the kernel"
            elif any(view.offset and view.storage.alignment < ALIGNMENT for view in views):
                fault = "a view of a misaligned argument; capture it with aligned tensors"
            if fault:
                raise UnsupportedInJax(f"XLA cannot pass {fault}", source_line(op.location))

    def trace(
        self, gpu: Gpu | None, arrays: Sequence[Any], run_xla_op: XlaRunner = trace_xla_op
    ) -> list[Any]:
        """The outputs, from kernels for `gpu`, or from the evaluator where that is None."""
        if gpu and gpu.arch.backend != gpu_named(self._program.target).arch.backend:
            # The pipeline takes out the inline assembly that it put in for the other vendor.
            return HostTracer(self._program.optimize("never", gpu.name)).trace(gpu, arrays)
        if gpu and (fitted := self._program.fitted(gpu.name)) is not self._program:
            return HostTracer(fitted).trace(gpu, arrays, run_xla_op)
        buffers = Buffers()
        with self._program.lock, self._host.module.context, ir.Location.unknown():
            for view, array in zip(self._arguments, arrays, strict=True):
                buffers.write(view, array)
            steps = [op for op in self._host.ops if op.name not in PASSIVE_OPS]
            uses = list(zip(self._outputs, self.output_specs, strict=True))
            typed = {op: self._typed_views(op) for op in steps if op.name != "fuse.launch"}
            uses += [use for operands in typed.values() for use in operands]
            buffers.wanted = {view.storage: spec for view, spec in uses if is_packed(spec.dtype)}
            for op in steps:
                if op.name == "fuse.launch":
                    self._launch(Launch(op), gpu, buffers)
                    continue
                effects = effects_of(op, self._kernels)
                reads, writes = sorted(effects.reads), sorted(effects.writes)
                inputs = [buffers.read(*typed[op][position]) for position in reads]
                if op.name == XLA_OP:
                    outputs = run_xla_op(op, inputs)
                else:
                    outputs = _host_op(op, [spec for _, spec in typed[op]], inputs)
                for position, output in zip(writes, outputs, strict=True):
                    buffers.write(typed[op][position][0], output)
            return [buffers.read(*use) for use in uses[: len(self._outputs)]]

    def _typed_views(self, op: ir.Operation) -> list[tuple[View, Any]]:
        views = [memory_view(self._host, value) for value in op.operands]
        specs = signature(op) if op.name == XLA_OP else map(spec_of, views)
        return list(zip(views, specs, strict=True))

    def _launch(self, launch: Launch, gpu: Gpu | None, buffers: Buffers) -> None:
        views = [self._host.view(value) for value in launch.operands]
        writes = effects_of(launch.op, self._kernels).writes
        used = dict.fromkeys(view.storage for view in views if view)
        written = list(dict.fromkeys(v.storage for n, v in enumerate(views) if v and n in writes))
        if not written or 0 in launch.grid:
            return
        given = [storage for storage in used if storage in buffers.arrays or storage not in written]
        # A storage that is both an operand and a result is reached through the result.
        slots: dict[Storage, int] = {storage: n for n, storage in enumerate(given + written)}
        call = Call(
            launch,
            self._kernels[launch.kernel_name],
            [buffers.whole(storage) for storage in given],
            [buffers.spec(storage) for storage in written],
            {given.index(storage): n for n, storage in enumerate(written) if storage in given},
            [slots[view.storage] if view else NUMBER for view in views],
            [
                view.offset if view else self._host.scalar(value) or 0
                for view, value in zip(views, launch.operands, strict=True)
            ],
        )
        results = call.launch_on(gpu) if gpu else call.evaluate()
        buffers.arrays.update(zip(written, results, strict=True))


def _host_op(op: ir.Operation, specs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """The new value of each operand that a fill, a literal or a torch call writes."""
    if op.name == "fuse.fill":
        value = np.asarray(get_attribute(op, "value")).astype(specs[0].dtype)
        return [jnp.full(specs[0].shape, value)]
    if op.name == "fuse.data":
        return [jnp.asarray(np.frombuffer(data_of(op), specs[0].dtype).reshape(specs[0].shape))]
    if op.name != "fuse.torch":
        raise cannot_run(op)
    from opt_fuse.runtime.torch.calls import TorchCall

    where, name = source_line(op.location), get_attribute(op, "op")
    warnings.warn(f"{where}: {name} runs in torch on the host, at every call", stacklevel=1)
    reads, writes = (sorted(set(get_attribute(op, key))) for key in ("reads", "writes"))
    callback = functools.partial(_run_in_torch, TorchCall(op), specs, reads, writes)
    return list(jax.pure_callback(callback, [specs[position] for position in writes], *inputs))


def _run_in_torch(
    call: Any, specs: Sequence[Any], reads: list[int], writes: list[int], *inputs: Any
) -> list[Any]:
    import torch

    arrays = [np.zeros(spec.shape, spec.dtype) for spec in specs]
    for position, array in zip(reads, inputs, strict=True):
        arrays[position][...] = array
    tensors = [
        torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
        for array in arrays
    ]
    call.run(tensors, torch.device("cpu"))
    return [arrays[position] for position in writes]
