"""A node of a graph that launches the user's own kernel, as the user wrote the launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from opt_fuse.frontends.capture.launches import INTERCEPTION
from opt_fuse.frontends.capture.trace import CaptureError, user_line
from opt_fuse.frontends.torch_internals import FakeTensor, is_making_a_graph
from opt_fuse.support.nesting import leaves
from opt_fuse.targets.triton_internals import Autotuner, JITFunction


@dataclass(frozen=True, eq=False)
class GraphLaunch:
    """The node's arguments are a grid for each config, and a dict of what is not constant."""

    kernel: Any
    positional: int
    """How many of the arguments were given by position."""
    constants: Mapping[str, Any]
    descriptors: frozenset[str]
    """The arguments that the node has as a tensor and a block shape."""
    is_batch_invariant: bool
    make_grid: Callable[..., Any] | None
    """If set, the node has no grids but this one's arguments, and it gives the grid function."""

    def target(self) -> Callable[..., None]:
        def launch(grids: Sequence[Sequence[int]], given: Mapping[str, Any]) -> None:
            self._launch(grids, given)

        launch.graph_launch = self  # type: ignore[attr-defined]
        return launch

    def _launch(self, grids: Sequence[Sequence[int]], given: Mapping[str, Any]) -> None:
        if any(isinstance(each, FakeTensor) for each in leaves(given)):
            refuse_to_be_traced()
            return  # Dynamo runs a branch or an `autograd.Function` for the shapes of its results.
        named = {**self.constants, **given}
        for name in self.descriptors:
            tensor, block = named[name]
            named[name] = TensorDescriptor.from_tensor(tensor, list(block))
        args = [named.pop(name) for name in self.kernel.arg_names[: self.positional]]

        def grid(meta: Mapping[str, Any]) -> Sequence[int]:
            pairs = zip(configs_of(self.kernel), grids, strict=True)
            # One config may set only some of what another sets.
            fitting = [(config, each) for config, each in pairs if config.items() <= meta.items()]
            return max(fitting, key=lambda pair: len(pair[0]))[1]

        if self.is_batch_invariant:
            require_batch_invariance()
        if self.make_grid is not None:
            self.kernel[self.make_grid(*grids)](*args, **named)
        else:
            self.kernel[grid if len(grids) > 1 else tuple(grids[0])](*args, **named)

    def takes_any_integer(self, name: str) -> bool:
        """Whether an argument reaches the kernel as it is, and nothing else looks at it."""
        *outer, inner = layers_of(self.kernel)
        for layer in outer:
            if not isinstance(layer, Autotuner) or name in layer.keys:
                return False
            if layer.early_config_prune or layer.perf_model:
                return False
        return not inner.pre_run_hooks and any(
            each.name == name and each.do_not_specialize and not each.is_constexpr
            for each in inner.params
            if each.annotation_type in ("", "i32", "i64")
        )


def launch_of(node: Any) -> GraphLaunch | None:
    found: GraphLaunch | None = getattr(node.target, "graph_launch", None)
    return found if isinstance(found, GraphLaunch) else None


def layers_of(kernel: Any) -> Iterator[Any]:
    """The autotuners and heuristics around a kernel, outermost first, and then the kernel."""
    while not isinstance(kernel, JITFunction):
        yield kernel
        kernel = kernel.fn
    yield kernel


def configs_of(kernel: Any) -> list[dict[str, Any]]:
    """The values that each choice of an autotuner gives to the kernel's parameters."""
    if not isinstance(kernel, Autotuner):
        return [{}]
    return [
        {name: value for name, value in each.all_kwargs().items() if name in kernel.arg_names}
        for each in kernel.configs
    ]


def refuse_to_be_traced() -> None:
    """For where launches are dropped. A graph that is made meanwhile would silently lack them."""
    if is_making_a_graph():
        message = "torch.export and make_fx cannot hold its launches; use torch.compile"
        raise CaptureError(message, user_line())


def require_batch_invariance() -> None:
    """If a call is being recorded, its program must keep an inner function's promise."""
    if (trace := getattr(INTERCEPTION.state, "trace", None)) is not None:
        trace.is_batch_invariant = True
