"""Every private name of torch that opt-fuse uses. The linter refuses one anywhere else."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from opt_fuse.support.versions import require_supported

require_supported("torch")

from torch._library import custom_ops, triton
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch, _pytree

pytree = _pytree
FakeTensor = fake_tensor.FakeTensor
OpOverload, OperatorBase = torch._ops.OpOverload, torch._ops.OperatorBase
OPERATOR_TYPES = OpOverload, torch._ops.OpOverloadPacket, custom_ops.CustomOpDef
DATA, IS_CUDA = torch._C.TensorBase.data, torch._C.TensorBase.is_cuda
"""The descriptors through which a function mode sees `tensor.data` and `tensor.is_cuda`."""

assert_async = torch._assert_async
has_storage = torch._C._has_storage
is_autocasting = torch._C._is_any_autocast_enabled

# Context managers.
below_autograd = torch._C._AutoDispatchBelowAutograd
no_autocast = torch._C._DisableAutocast
no_function_modes = torch._C.DisableTorchFunction
no_dispatch = torch._C._DisableTorchDispatch
no_dispatch_modes = _python_dispatch._disable_current_modes
no_fake_mode = fake_tensor.unset_fake_temporarily
no_triton_wrappers = functools.partial(triton.set_wrap_triton_enabled, False)

_Key = torch._C.DispatchKey


class EagerDispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that does not cost the seconds of importing Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def storage_id(storage: torch.UntypedStorage) -> int:
    """Equal for two handles of one storage, even of a meta storage, which has no address."""
    return int(storage._cdata)


def use_count(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def current_device() -> int:
    """`torch.cuda.current_device()`, without its check that CUDA has started."""
    return int(torch._C._cuda_getDevice())


def direct_empty_strided(device: torch.device) -> Callable[..., torch.Tensor] | None:
    """The short cut by which Inductor allocates on the current device of this type."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)


def schema_of(operator: Any) -> Any:
    return operator._schema


def custom_op_bodies(operator: Any) -> dict[str | None, Callable[..., Any]] | None:
    """The functions of a `torch.library.custom_op` by type of device, or None for another."""
    if not isinstance(operator, custom_ops.CustomOpDef):
        name = getattr(operator, "_qualified_op_name", None) or getattr(operator, "_name", "")
        operator = custom_ops.OPDEFS.get(name)
    return None if operator is None else dict(operator._backend_fns)


def python_body(operator: Any) -> Callable[..., Any] | None:
    """The GPU implementation of a custom operator, if it is Python that can be looked into."""
    if (bodies := custom_op_bodies(operator)) is not None:
        body = bodies.get("cuda") or bodies.get(None)
        return getattr(body, "__wrapped__", body)  # The wrapper would import Dynamo.
    if operator.namespace in ("aten", "prims"):
        return None
    name = operator.name().replace("::", "/")
    for key in (_Key.CUDA, _Key.CompositeExplicitAutograd):
        if operator.has_kernel_for_dispatch_key(key):
            if f"{name}/{key.name}" not in torch.library._impls:
                return None
            kernel = torch.library.get_kernel(operator, key)
            return functools.partial(kernel.call_boxed, torch._C.DispatchKeySet(key))
    return None


def composite_body(operator: Any) -> Callable[..., Any] | None:
    """An operator that is only other operators. It arrives whole where autograd is skipped."""
    key = _Key.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return None
    return functools.partial(operator._op_dk, key)


def import_comptime() -> Any:
    """Dynamo's way to run a function while it traces. Importing it takes seconds."""
    from torch._dynamo.comptime import comptime

    return comptime


def predates_graph(variable: Any) -> bool:
    """Whether one of comptime's variables holds an object that the graph did not make."""
    return variable._i_will_not_complain_if_bc_breaks_VariableTracker().source is not None


def side_effects(context: Any) -> Any:
    """What Dynamo has put off until the graph has run, given comptime's context."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
