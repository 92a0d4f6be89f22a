"""The private names by which a function that Inductor compiled is seen through.

Nothing here imports Inductor: if it has compiled something, it is loaded already.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opt_fuse.support.nesting import leaves

_HEURISTICS = "torch._inductor.runtime.triton_heuristics"
_TORCH = os.path.join(torch.__path__[0], "")
_READS_NO_VALUES = tuple(
    os.path.join(_TORCH, f"{each}.py")
    for each in ("_dynamo/eval_frame", "_dynamo/guards", "nn/modules/module")
)
_HARMLESS_GLOBALS = frozenset(
    {"assert_size_stride", "assert_alignment", "get_raw_stream", "extern_kernels", "aten"}
    | {"torch", "math", "empty_strided", "device", "inf", "nan"}
)
_OBSTACLES = frozenset({"randint", "item"})
_GRID_ARGUMENTS = ["_grid_0", "_grid_1", "_grid_2"]
AUTOGRAD_ENTRY = torch.autograd.Function.apply.__func__.__code__


def autotuner_classes() -> list[type]:
    """The class of Inductor's kernels, if it is loaded."""
    found = getattr(sys.modules.get(_HEURISTICS), "CachingAutotuner", None)
    return [found] if found else []


def writes_triton(wrapper: types.FrameType, device: torch.device) -> bool:
    """Whether a call of what `torch.compile` returned goes to Triton kernels from Inductor."""
    backend: Any = getattr(wrapper.f_locals.get("self"), "callback", None)
    for _ in range(8):  # Dynamo has wrapped it several times.
        backend = getattr(backend, "_torchdynamo_orig_backend", backend)
    if type(backend) is not torch._TorchCompileInductorWrapper:
        return False
    from torch._inductor import config

    def setting(name: str) -> Any:
        return backend.config.get(name, getattr(config, name))

    has_graphs = backend.config.get("triton.cudagraphs", config.triton.cudagraphs)
    if has_graphs or setting("cpp_wrapper") or device.type not in ("cpu", "cuda"):
        return False
    return bool(setting(f"{device.type}_backend") == "triton")


def computes_nothing(frame: types.FrameType) -> bool:
    """Of the frames that run between `torch.compile`'s wrapper and the compiled code."""
    code = frame.f_code
    if code.co_filename == "<string>":
        return code.co_name in ("guard", "<lambda>")
    if code.co_filename.endswith("convert_frame.py"):
        return False  # It compiles, and then times kernels on the arguments.
    if code.co_filename in _READS_NO_VALUES:
        return True
    if not code.co_filename.startswith(_TORCH) and not code.co_filename.endswith("contextlib.py"):
        return False
    return not leaves(list(frame.f_locals.values()), (torch.Tensor, torch.nn.Module))


def is_one_graph(code: types.CodeType) -> bool:
    """Whether Dynamo wrote this code, to call one compiled graph and to return."""
    names = [name for name in code.co_names if name.startswith(("__compiled_fn", "__resume_at"))]
    return len(names) == 1 and names[0].startswith("__compiled_fn")


def is_generated_wrapper(frame: types.FrameType) -> bool:
    """Whether Inductor wrote this function, to allocate a graph's buffers and call its kernels."""
    return frame.f_code.co_name == "call" and "async_compile" in frame.f_globals


def visible_globals(frame: types.FrameType) -> dict[str, Any] | None:
    """For a generated wrapper: equivalents that dispatch, of the globals that bypass the modes.

    None if it uses one that is not known, such as a kernel in C++, or a kernel not yet tuned.
    """
    replacements = {}
    if _OBSTACLES.intersection(frame.f_code.co_names):
        return None
    for name in frame.f_globals.keys() & frame.f_code.co_names:
        value = frame.f_globals[name]
        if name in _DISPATCHING:
            replacements[name] = _DISPATCHING[name]
        elif type(value) in autotuner_classes():
            if tuned(value) is None:
                return None
        elif name not in _HARMLESS_GLOBALS and not isinstance(value, torch.Tensor):
            return None
    return replacements


def _allocator(device: str) -> Any:
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device=device
    )


def _reinterpret(tensor: torch.Tensor, sizes: Any, strides: Any, offset: int = 0) -> torch.Tensor:
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.data_ptr() % 16 == 0:
        return tensor
    return sys.modules["torch._inductor.utils"].clone_preserve_strides(tensor)


_DISPATCHING = {
    "empty_strided_cpu": _allocator("cpu"),
    "empty_strided_cuda": _allocator("cuda"),
    "reinterpret_tensor": _reinterpret,
    "copy_if_misaligned": _aligned,
    "copy_misaligned": _aligned,
}


@dataclass
class Tuned:
    """One of Inductor's kernels, with the config that it has settled on."""

    function: Any
    """The `JITFunction`."""
    types: Mapping[str, Any]
    """Of its parameters, as a Triton signature has them."""
    settings: dict[str, Any]
    """Its constants, and the options to compile it with."""
    names: Sequence[str]
    """Of the arguments that a call passes."""
    grid_formula: Any
    kernel: Any = None
    """For the capture to keep its own form of the kernel in."""

    @property
    def takes_grid(self) -> bool:
        """Whether a call passes the grid after the kernel's arguments."""
        return self.names[-3:] == _GRID_ARGUMENTS

    def grid(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(self.grid_formula.eval_slow(dict(zip(self.names, args, strict=True))))


def tuned(tuner: Any) -> Tuned | None:
    extra = list(tuner.inductor_meta.get("extra_launcher_args", ()))
    if len(tuner.launchers) != 1 or extra not in ([], _GRID_ARGUMENTS):
        return None
    config = tuner.launchers[0].config
    known = vars(tuner).get("_opt_fuse")
    if known is None or known[0] is not config:
        try:
            known = tuner._opt_fuse = config, _tuned(tuner, config)
        except (AttributeError, KeyError, TypeError):  # Another release of torch.
            return None
    found: Tuned = known[1]
    return found


def _tuned(tuner: Any, config: Any) -> Tuned:
    # A kernel that another process compiled arrives without its Python function.
    function = tuner.fn if tuner.fn.fn is not None else tuner._reload_kernel().fn
    meta = tuner._create_compile_meta(config)
    options = tuner._create_compile_options(config, meta)
    constants = {it.name: meta["constants"][it.name] for it in function.params if it.is_constexpr}
    names = [name for name in function.arg_names if name not in constants]
    names += tuner.inductor_meta.get("extra_launcher_args", ())
    # Not every release of Triton knows these two, whose default is 0.
    specialized = ("num_consumer_groups", "num_buffers_warp_spec")
    options = {name: it for name, it in options.items() if it or name not in specialized}
    grid = sys.modules[_HEURISTICS].GridExpr.from_meta(tuner.inductor_meta, config)
    return Tuned(function, meta["signature"], options | constants, names, grid)
