"""Split a graph into the stretches that may become programs, and the nodes that stay with torch."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_arg

from opt_fuse.frontends.capture.descriptions import description_of
from opt_fuse.frontends.capture.trace import GRAPH_LINE, users_among
from opt_fuse.frontends.graphs.launches import launch_of
from opt_fuse.frontends.layers import starts_a_layer
from opt_fuse.frontends.torch_internals import (
    CONTEXT_ENTRIES,
    CONTEXT_EXITS,
    SET_GRAD_ENABLED,
    FakeTensor,
    HigherOrderOperator,
    custom_operator,
    python_body,
)
from opt_fuse.support.errors import SourceLine
from opt_fuse.support.nesting import leaves

_SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_TRUSTED_MODULES = ("torch", "_operator", "operator", "builtins", "math")
_PRODUCTS = ("linear", "mm", "addmm", "matmul", "_int_mm", "_scaled_mm")
_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)


@dataclass(frozen=True)
class Facts:
    """What Dynamo knew of a node."""

    where: SourceLine | None
    symbols: frozenset[Any]
    """The dynamic sizes and numbers in what it takes and gives."""
    sizes: frozenset[Any]
    """Those of them that are in the shapes or the strides of its tensors."""
    is_pure: bool
    """Whether it computes from its arguments alone, if its custom operator is known to."""
    may_launch: bool
    subclasses: frozenset[type]
    """Of the tensors that it takes and gives."""
    rows: frozenset[Any]
    """The dynamic sizes that count rows: of a product with a matrix, or of an input."""
    has_tensors: bool
    is_scalar: bool
    custom: Any
    """The custom operator that it calls, if it does."""

    @property
    def is_recordable(self) -> bool:
        is_known = self.custom is None or description_of(self.custom) or python_body(self.custom)
        return self.is_pure and bool(is_known)


def facts_of(node: Node) -> Facts:
    own, given = values_of(node), [it for each in node.all_input_nodes for it in values_of(each)]
    tensors = [each for each in own + given if isinstance(each, torch.Tensor)]
    dynamic = [each for each in own + given if isinstance(each, _SCALARS[2:])]
    dynamic += filter(is_strided, tensors)
    lines = [SourceLine(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    custom = custom_operator(node.target)
    subclasses = frozenset(type(each) for each in tensors if not isinstance(each, FakeTensor))
    return Facts(
        where=users_among(reversed(lines)),
        symbols=frozenset(symbol for each in dynamic for symbol in free_symbols(each)),
        sizes=frozenset(
            free_symbols([(it.shape, it.stride()) for it in tensors if is_strided(it)])
        ),
        is_pure=launch_of(node) is not None or _is_pure(node, custom, own, given),
        may_launch=launch_of(node) is not None or custom is not None or bool(subclasses),
        subclasses=subclasses,
        rows=_rows(node, own, given),
        has_tensors=bool(tensors),
        is_scalar=bool(own) and all(isinstance(each, _SCALARS) for each in own),
        custom=custom,
    )


def name_of_node(node: Node) -> str:
    """Of the function, the method or the operator that it calls."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _rows(node: Node, own: list[Any], given: list[Any]) -> frozenset[Any]:
    made = [each for each in own if isinstance(each, torch.Tensor) and is_strided(each)]
    if node.op == "placeholder":  # A KV cache has four axes, and a mask has its length last.
        made = [each for each in made if each.ndim <= 3]
    elif name_of_node(node) not in _PRODUCTS or all(getattr(it, "ndim", 0) != 2 for it in given):
        made = []
    return frozenset(free_symbols([each.shape[:-1] for each in made]))


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def values_of(node: Node) -> list[Any]:
    """The fake tensors and the numbers that a node gives."""
    return [each for each in leaves(node.meta.get("example_value")) if each is not None]


def _is_pure(node: Node, custom: Any, own: list[Any], given: list[Any]) -> bool:
    """Whether a node is known to compute from its arguments alone, and to need no gradients."""
    if node.target in (*CONTEXT_ENTRIES, *CONTEXT_EXITS, SET_GRAD_ENABLED):
        return True
    if custom is not None:
        is_known = True
    elif node.op == "call_function":
        package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
        is_known = package in _TRUSTED_MODULES and not isinstance(node.target, HigherOrderOperator)
    else:
        is_known = node.op == "call_method" and node.target != "item"
    if not is_known:
        return False
    if not all(isinstance(each, (torch.Tensor, *_SCALARS)) for each in own + given):
        return False
    if own:
        return not any(getattr(each, "requires_grad", False) for each in own)
    writes = custom is not None or node.target is operator.setitem
    return writes and not any(getattr(each, "requires_grad", False) for each in given)


@dataclass(frozen=True)
class Region:
    """Nodes that follow one another, as a function."""

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @staticmethod
    def of(nodes: Sequence[Node]) -> Region:
        inside = set(nodes)
        given = (each for node in nodes for each in node.all_input_nodes if each not in inside)
        outputs = (node for node in nodes if not inside.issuperset(node.users))
        return Region(tuple(nodes), tuple(dict.fromkeys(given)), tuple(outputs))

    def variables(self) -> frozenset[int]:
        """The positions of the inputs that go nowhere but to `do_not_specialize` parameters."""
        return frozenset(
            position
            for position, node in enumerate(self.inputs)
            if all(is_passed_on(node, user) for user in node.users if user in self.nodes)
        )

    def as_function(self) -> Callable[..., tuple[Any, ...]]:
        """`run`, as Python that only calls the nodes."""
        graph = Graph()
        new = {node: graph.placeholder(f"input{n}") for n, node in enumerate(self.inputs)}
        for node in self.nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
        graph.output(tuple(new[node] for node in self.outputs))
        forward: Callable[..., tuple[Any, ...]] = GraphModule({}, graph).forward
        return forward

    def run(self, values: Sequence[Any], call: Callable[[Node, Any, Any], Any]) -> tuple[Any, ...]:
        """`call` takes a node with its arguments and keywords, and gives its value."""
        known = dict(zip(self.inputs, values, strict=True))
        last_user = {each: node for node in self.nodes for each in (node, *node.all_input_nodes)}
        for node in self.nodes:
            known[node] = call(node, *map_arg((node.args, node.kwargs), known.__getitem__))
            for each in (node, *node.all_input_nodes):
                if last_user[each] is node and each not in self.outputs:
                    del known[each]
        return tuple(known[node] for node in self.outputs)


def call_node(node: Node, args: Any, kwargs: Any, where: SourceLine | None = None) -> Any:
    token = GRAPH_LINE.set(where)
    try:
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)
    finally:
        GRAPH_LINE.reset(token)


def is_passed_on(node: Node, user: Node) -> bool:
    """Whether `user` is a launch that takes `node` only for `do_not_specialize` parameters."""
    if (launch := launch_of(user)) is None:
        return False
    grids, given = user.args
    others = [value for name, value in given.items() if not launch.takes_any_integer(name)]
    return node not in leaves((grids, others), Node) and any(
        each is node for each in given.values()
    )


def hoist_numbers(graph: Graph, facts: dict[Node, Facts]) -> set[Node]:
    """Move to the top the arithmetic on a graph's numbers that only makes a seed or a position.

    A region then takes the result as an argument, which it need not be recorded again for.
    """
    of_numbers: set[Node] = set()
    for node in graph.nodes:
        is_given = node.op == "placeholder" or _is_float_argument(node)
        is_derived = facts[node].is_recordable and of_numbers.issuperset(node.all_input_nodes)
        if facts[node].is_scalar and (is_given or is_derived):
            of_numbers.add(node)
    wanted: set[Node] = set()
    for node in reversed(graph.nodes):
        is_needed = any(user in wanted or is_passed_on(node, user) for user in node.users)
        if node in of_numbers and (is_needed or _is_float_argument(node)):
            wanted.add(node)
    place = next((node for node in reversed(graph.nodes) if node.op == "placeholder"), None)
    for node in [each for each in graph.nodes if each in wanted and each.op != "placeholder"]:
        assert place is not None
        if place.next is not node:
            place.append(node)
        place = node
    return wanted


def _is_float_argument(node: Node) -> bool:
    """Dynamo passes a float that changes in a tensor, and reads it with `item`."""
    source = node.args[0] if node.op == "call_method" and node.target == "item" else None
    return getattr(source and source.meta.get("grapharg"), "pass_arg_as_tensor", False) is True


def regions_of(
    graph: Graph,
    facts: dict[Node, Facts],
    left_out: Collection[Node],
    symbols_of: Callable[[Facts], frozenset[Any]] = operator.attrgetter("symbols"),
) -> Iterator[Region]:
    """The longest stretches of recordable nodes, with at most one layer of a model in each.

    A size or a number that no launch sees and that counts no rows, such as the length of a KV cache
    or a position in it, would need a new program for each value. A node with one in `symbols_of`
    stays with torch.
    """
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
    kept = {node for node in nodes if facts[node].is_recordable and node not in left_out}
    seen = {symbol for node in kept if facts[node].may_launch for symbol in facts[node].symbols}
    seen.update(symbol for node in nodes for symbol in facts[node].rows)
    if not any(facts[it].may_launch or name_of_node(it) in _PRODUCTS for it in nodes):
        seen.update(each for node in graph.nodes for each in facts[node].rows)
    kept = {node for node in kept if symbols_of(facts[node]) <= seen}
    while True:
        runs = (run for is_in, run in itertools.groupby(nodes, kept.__contains__) if is_in)
        stretches = [layer for run in runs for layer in _layers(run)]
        unpaired = [node for stretch in stretches for node in _unpaired(stretch)]
        if not unpaired:
            break
        kept.difference_update(unpaired)
    return (Region.of(each) for each in stretches if any(facts[it].has_tensors for it in each))


def _layers(nodes: Iterable[Node]) -> list[list[Node]]:
    layers: list[list[Node]] = [[]]
    names: list[str] = []
    for node in nodes:
        if starts_a_layer(name_of_node(node), names):
            layers.append([])
            names = []
        layers[-1].append(node)
        names.append(name_of_node(node))
    return layers


def _unpaired(stretch: Sequence[Node]) -> Iterator[Node]:
    """The nodes by which a stretch would leave torch in another state than it found."""
    for node in stretch:
        if node.target in CONTEXT_ENTRIES and not (node.users and set(stretch) >= set(node.users)):
            yield node
        if node.target in CONTEXT_EXITS and node.args[0] not in stretch:
            yield node
    changes = [node for node in stretch if node.target is SET_GRAD_ENABLED]
    if len(changes) % 2:
        yield changes[-1]


def replace_regions(
    graph: Graph, calls: dict[Region, Callable[[Graph, list[Node]], Sequence[Node]]]
) -> Graph:
    """A copy of a graph. Each function adds nodes for its region, and gives its outputs."""
    copy = Graph()
    new: dict[Node, Node] = {}
    inside = {node for region in calls for node in region.nodes}
    ends = {region.nodes[-1]: region for region in calls}
    for node in graph.nodes:
        if (region := ends.get(node)) is not None:
            outputs = calls[region](copy, [new[each] for each in region.inputs])
            new.update(zip(region.outputs, outputs, strict=True))
        elif node not in inside:
            new[node] = copy.node_copy(node, new.__getitem__)
            for name, value in vars(node).items():  # Dynamo hangs attributes on its nodes.
                vars(new[node]).setdefault(name, value)
    return copy


def items_of(graph: Graph, node: Node, count: int) -> list[Node]:
    return [graph.call_function(operator.getitem, (node, position)) for position in range(count)]
