"""Every private name of torch that opt-fuse uses, but for those in `dynamo_internals`.

The linter refuses one anywhere else.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, TypeVar

import torch

from opt_fuse.support.versions import require_supported

require_supported("torch")

from torch._library import custom_ops, triton
from torch._subclasses import fake_tensor
from torch.utils import _device, _python_dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

CONTEXT_ENTRIES = (
    torch.amp._enter_autocast,
    torch.autograd.grad_mode._enter_inference_mode,
    torch.cuda._exchange_device,
)
CONTEXT_EXITS = (
    torch.amp._exit_autocast,
    torch.autograd.grad_mode._exit_inference_mode,
    torch.cuda._maybe_exchange_device,
)
"""How Dynamo's graphs hold `with` blocks. An exit is given what its entry gave."""
SET_GRAD_ENABLED = torch._C._set_grad_enabled
"""Dynamo puts it in a graph only where it changes the state."""

FakeTensor = fake_tensor.FakeTensor
OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
HigherOrderOperator, CustomOperator = torch._ops.HigherOrderOperator, custom_ops.CustomOpDef
DATA, IS_CUDA = torch._C.TensorBase.data, torch._C.TensorBase.is_cuda
"""The descriptors through which a function mode sees `tensor.data` and `tensor.is_cuda`."""

assert_async = torch._assert_async
count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
has_storage = torch._C._has_storage
is_autocasting = torch._C._is_any_autocast_enabled
sees_subclasses = torch._C._is_torch_function_enabled
"""False inside a `__torch_function__` that has handed the call back to torch."""

# Context managers.
below_autograd = torch._C._AutoDispatchBelowAutograd
no_autocast = torch._C._DisableAutocast
no_function_modes = torch._C.DisableTorchFunction
no_dispatch = torch._C._DisableTorchDispatch
no_dispatch_modes = _python_dispatch._disable_current_modes
no_fake_mode = fake_tensor.unset_fake_temporarily
no_triton_wrappers = functools.partial(triton.set_wrap_triton_enabled, False)

ATTENTION_SETTINGS = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_sdp_priority_order,
    torch._C._get_math_sdp_allow_fp16_bf16_reduction,
)
"""What `scaled_dot_product_attention` reads to choose among its kernels."""
STREAM_CHANGES = frozenset(("_cuda_setStream", "_accelerator_setStream"))
DEVICE_WAITS = frozenset(("_cuda_synchronize", "_accelerator_synchronizeDevice"))
"""Names of functions in `torch._C`."""

DLPACK_EXPORTS = frozenset(("_to_dlpack", "_to_dlpack_versioned"))
_HARMLESS_SETTERS = (
    "_set_grad_",
    "_set_fwd_grad",
    "_set_sdp_",
    "_set_dispatch",
    "_set_view_replay",
    "_set_multithreading",
)
"""Those of `_set_sdp_` choose an operator, which a recording holds."""

_Key = torch._C.DispatchKey


class EagerDispatchMode(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that does not cost the seconds of importing Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would quietly compile nothing under this mode."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextlib.contextmanager
def without_modes(kinds: tuple[type, ...]) -> Iterator[Callable[[], Any]]:
    """Take the modes of these classes off both of torch's stacks, and leave the others on.

    It gives a function, whose result is a context in which they are back.
    """
    stacks = _replace_modes([], [])
    try:
        _replace_modes(*([it for it in stack if not isinstance(it, kinds)] for stack in stacks))
        yield functools.partial(_with_modes, stacks)
    finally:
        _replace_modes(*stacks)


@contextlib.contextmanager
def _with_modes(stacks: list[list[Any]]) -> Iterator[None]:
    before = _replace_modes(*stacks)
    try:
        yield
    finally:
        _replace_modes(*before)


def _replace_modes(function_modes: list[Any], dispatch_modes: list[Any]) -> list[list[Any]]:
    """Gives the two stacks as they were."""
    before = []
    for module, depth, modes in (
        (torch.overrides, torch._C._len_torch_function_stack, function_modes),
        (_python_dispatch, torch._C._len_torch_dispatch_stack, dispatch_modes),
    ):
        before.append([module._pop_mode() for _ in range(depth())][::-1])
        for mode in modes:
            module._push_mode(mode)
    return before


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


def custom_operator(target: Any) -> Any:
    """The operator that something stands for, if that is one and is not torch's own."""
    if isinstance(target, CustomOperator):
        return target._opoverload
    if isinstance(target, OpOverloadPacket):
        target = getattr(target, target.overloads()[0])
    is_custom = isinstance(target, OpOverload) and target.namespace not in ("aten", "prims")
    return target if is_custom else None


def plain_body(operator: Any) -> Callable[..., Any] | None:
    """The function that `custom_op` or `triton_op` was given, if it is the GPU's implementation."""
    body = python_body(operator)
    while inspect.isfunction(body) and body.__module__ in (custom_ops.__name__, triton.__name__):
        body = inspect.getclosurevars(body).nonlocals.get("fn")
    return body if inspect.isfunction(body) else None


def python_body(operator: Any) -> Callable[..., Any] | None:
    """The GPU implementation of a custom operator, if it is Python that can be looked into."""
    if not isinstance(operator, OpOverload):
        return None
    if (definition := custom_ops.OPDEFS.get(operator._name)) is not None:
        bodies = definition._backend_fns
        body = bodies.get("cuda") or bodies.get(None)
        found: Callable[..., Any] | None = getattr(body, "__wrapped__", body)
        return found  # The wrapper would import Dynamo.
    if operator.namespace in ("aten", "prims"):
        return None
    name = operator.name().replace("::", "/")
    for key in (_Key.CUDA, _Key.CompositeExplicitAutograd):
        if operator.has_kernel_for_dispatch_key(key):
            if f"{name}/{key.name}" not in torch.library._impls:
                return None
            kernel = torch.library.get_kernel(operator, _Key.CUDA)  # An alias key has none.
            return functools.partial(kernel.call_boxed, torch._C.DispatchKeySet(_Key.CUDA))
    return None


def composite_body(operator: Any, device: torch.device) -> Callable[..., Any] | None:
    """An operator that eager torch runs as other operators, on this device and on a GPU.

    It arrives whole where autograd is skipped.
    """

    def has_kernel(key: Any) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))

    own = _Key.CUDA, _Key.CompositeExplicitAutograd, *([_Key.CPU] if device.type == "cpu" else [])
    if not has_kernel(_Key.CompositeImplicitAutograd) or any(map(has_kernel, own)):
        return None
    return functools.partial(operator._op_dk, _Key.CompositeImplicitAutograd)


def eager_body(operator: Any) -> Callable[..., Any] | None:
    """For an operator that takes another and only calls operators, what eager torch runs."""
    is_known = operator.name() == "out_dtype"
    return operator.py_kernels[_Key.CompositeExplicitAutograd] if is_known else None


def overrides_functions(kind: type[torch.Tensor]) -> bool:
    own = inspect.getattr_static(kind, "__torch_function__")
    return kind is not torch.Tensor and own is not torch._C._disabled_torch_function_impl


def undeclared_writes(operator: Any, arguments: Mapping[str, Any]) -> list[str]:
    """The arguments that torch knows an operator to write although its schema does not say so."""
    if not _may_write_undeclared(operator):
        return []
    info = torch._C._SchemaInfo(operator._schema)
    for name, value in arguments.items():
        if isinstance(value, bool):
            info.add_argument_value(name, value)
    declared = {each.name for each in operator._schema.arguments if each.is_write}
    return [name for name in arguments if name not in declared and info.is_mutable(name)]


@functools.cache
def _may_write_undeclared(operator: Any) -> bool:
    info, arguments = torch._C._SchemaInfo(operator._schema), operator._schema.arguments
    return any(info.is_mutable(each.name) and not each.is_write for each in arguments)


def result_slots(returned: Any) -> list[torch.Tensor | None]:
    """What an operator returned where its schema has tensors. A device's kernel may give None."""
    if isinstance(returned, tuple | list):
        return [slot for each in returned for slot in result_slots(each)]
    return [returned] if returned is None or isinstance(returned, torch.Tensor) else []


def function_modes() -> list[Any]:
    """Those that are on, other than the one for a default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [each for each in modes if type(each) is not _device.DeviceContext]


def has_modes() -> bool:
    return bool(count_dispatch_modes() or function_modes())


def foreign_dispatch_mode() -> Any:
    """A mode that expects to see each operator as it runs, if one is on."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return next((each for each in modes if not isinstance(each, EagerDispatchMode)), None)


def is_making_a_graph() -> bool:
    proxy = torch._C._TorchDispatchModeKey.PROXY
    return bool(
        torch._C._get_dispatch_mode(proxy) or torch._ops._get_dispatch_mode_pre_dispatch(proxy)
    )


def script_class(value: Any) -> str | None:
    """The name of the C++ class of an operator's argument or result, if it is an object."""
    return value._type().name() if isinstance(value, torch.ScriptObject) else None


def process_group_named(name: str) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)


def finished_work() -> Any:
    """What a collective returns, for one that has nothing left to wait for."""
    future = torch.futures.Future()
    future.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def hide_from_dynamo(function: Function) -> Function:
    """Dynamo then compiles neither its frame nor those under it. It may still inline it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_to_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_compiled_call(frame: FrameType) -> bool:
    """Whether a frame is the wrapper that `torch.compile` returns."""
    return frame.f_code.co_name == "compile_wrapper" and "_dynamo" in frame.f_code.co_filename


def changes_a_setting(name: str) -> bool:
    """Whether a function of `torch._C` may change what later operators compute."""
    return name.startswith(("_set_", "_cuda_set_")) and not name.startswith(_HARMLESS_SETTERS)
