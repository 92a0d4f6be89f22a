"""What makes a module a valid program, beyond what MLIR itself checks."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Mapping

from opt_fuse.dialects_ext.bindings import ir, ops_in, source_line, walk
from opt_fuse.dialects_ext.builder import create, defining_op, get_attribute
from opt_fuse.dialects_ext.group_ops import BUFFER_USES, GroupOp, verify_group
from opt_fuse.dialects_ext.host import (
    ALIGNMENT,
    FORMAT_VERSION,
    PLAN,
    HostFunction,
    Launch,
    argument_attributes,
    kernels_of,
    layout_of,
    span,
)
from opt_fuse.dialects_ext.host_ops import HOST_OPS, verify_host_op
from opt_fuse.dialects_ext.numerics.formats import F64, I1, I8, format_of, is_pointer
from opt_fuse.dialects_ext.stablehlo import XLA_OP, is_stablehlo
from opt_fuse.support.errors import InvalidProgram, SourceLine

MAX_BUFFER_BYTES = 1 << 48
"""More than any GPU can address, and little enough that no offset overflows 64 bits."""

_UPSTREAM_HOST_OPS = (
    "arith.constant",
    "memref.alloc",
    "memref.dealloc",
    "memref.reinterpret_cast",
)
_INTEGER_OPTIONS = {
    "num_warps": (1, 64),
    "num_ctas": (1, 16),
    "num_stages": (0, 64),
    "maxnreg": (1, 256),
}

Kernels = Mapping[str, ir.Operation]


def verify(module: ir.Module) -> None:
    """Raise `InvalidProgram` at the first fault."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise InvalidProgram(*first_diagnostic(error)) from None
    with module.context:
        _checked(module.operation, _verify_module, module)


def first_diagnostic(error: ir.MLIRError) -> tuple[str, SourceLine | None]:
    """The message and position of an error that MLIR raised."""
    for diagnostic in error.error_diagnostics:
        # Unlike an op's, a diagnostic's location does not come as its own subclass.
        location = ir.Location.from_attr(diagnostic.location.attr, diagnostic.location.context)
        return diagnostic.message, source_line(location)
    return error.message, None


def _checked(op: ir.Operation, check: Callable[..., None], *arguments: object) -> None:
    """Run a check, and locate at `op` any fault that it does not locate itself."""
    try:
        check(*arguments)
    except InvalidProgram as error:
        raise InvalidProgram(error.message, error.where or source_line(op.location)) from None
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        # Unregistered ops may hold anything, and reading one that is not in its form fails so.
        raise InvalidProgram(f"malformed '{op.name}': {error}", source_line(op.location)) from error


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidProgram(message)


def _verify_module(module: ir.Module) -> None:
    version = get_attribute(module.operation, "fuse.format", FORMAT_VERSION)
    _require(
        type(version) is int and 1 <= version <= FORMAT_VERSION,
        f"unknown format version {version}; this opt-fuse reads up to {FORMAT_VERSION}",
    )
    _require(
        isinstance(get_attribute(module.operation, "fuse.target", ""), str),
        'fuse.target must be a string, such as "h100"',
    )
    for op in ops_in(module.body):
        _checked(op, _verify_top_level, op)
    host = HostFunction.find(module)
    if is_stablehlo(module):
        host = None  # It becomes a host function in import-stablehlo.
        for op in walk(module.operation):
            _checked(op, _verify_tensor_sizes, op)
    for op in ops_in(module.body):
        if op.name != PLAN and (host is None or op != host.op):
            _verify_no_fuse_ops(op)
    if host is not None:
        kernels = kernels_of(module)
        _checked(host.op, _verify_signature, host)
        for op in host.ops:
            _checked(op, _verify_host_op, op, host, kernels)


def _verify_tensor_sizes(op: ir.Operation) -> None:
    for value in (*op.operands, *op.results):
        if isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape:
            _require(
                math.prod(value.type.shape) * F64.bytes < MAX_BUFFER_BYTES,
                f"{value.type} has over 2^45 elements, which is the limit",
            )


def _verify_top_level(op: ir.Operation) -> None:
    if op.name == PLAN:
        _require(
            all(isinstance(get_attribute(op, name), str) for name in ("sym_name", "code", "data"))
            and not (len(op.operands) or len(op.results) or len(op.regions)),
            f"'{PLAN}' has the strings 'sym_name', 'code' and 'data', and nothing else",
        )
        return
    _require(
        op.name != "builtin.module",
        "a program is one module; for a file of several, pass --split-input-file and put "
        "'// -----' between them",
    )
    _require(
        "sym_name" in op.attributes and not op.name.startswith("fuse."),
        f"'{op.name}' cannot stand outside a function",
    )
    if op.name in ("func.func", "tt.func"):
        _require(len(op.regions[0].blocks), "a function needs a body")


def _verify_no_fuse_ops(parent: ir.Operation) -> None:
    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name.startswith("fuse."):
            misplaced.append(op)
        return ir.WalkResult.ADVANCE

    misplaced: list[ir.Operation] = []
    parent.walk(visit)
    for op in misplaced:
        home = "module" if op.name == PLAN else "host function: @main, which takes memrefs"
        message = f"'{op.name}' must stand directly in the {home}"
        raise InvalidProgram(message, source_line(op.location))


def _verify_signature(host: HostFunction) -> None:
    _require(len(host.op.regions[0].blocks) == 1, "the host function must be a single block")
    for position, attributes in enumerate(argument_attributes(host.op)):
        _verify_memref(host.arguments[position].type, f"argument {position} of the host function")
        for name in ("fuse.storage", "fuse.offset", "fuse.alignment"):
            value = attributes.get(name, 0)
            _require(
                type(value) is int and 0 <= value < MAX_BUFFER_BYTES,
                f"{name} of argument {position} must be an integer that is not negative",
            )
        _require(
            _is_power_of_two(attributes.get("fuse.alignment", ALIGNMENT)),
            f"fuse.alignment of argument {position} must be a power of two",
        )
    _require(host.ops[-1].name == "func.return", "the host function must end in 'return'")


def _verify_memref(kind: ir.Type, what: str) -> None:
    _require(isinstance(kind, ir.MemRefType), f"{what} must be a memref, not {kind}")
    _require(kind.has_static_shape, f"{what} must have a static shape, not {kind}")
    _require(not is_pointer(kind), f"{what} must hold numbers, not pointers")
    shape, strides, offset = layout_of(kind)
    _require(
        min(offset, *strides, 0) >= 0,
        f"{what} must have a static offset and strides, none of them negative, not {kind}",
    )
    _require(
        (offset + span(shape, strides)) * format_of(kind).bytes < MAX_BUFFER_BYTES,
        f"{what} is larger than 2^48 bytes, which is the limit",
    )


def _verify_host_op(op: ir.Operation, host: HostFunction, kernels: Kernels) -> None:
    if op.name == "fuse.launch":
        _verify_launch(op, host, kernels)
    elif op.name == "fuse.group":
        _verify_group(op, kernels)
    elif op.name in HOST_OPS:
        verify_host_op(op)
    elif op.name == XLA_OP:
        _verify_xla_op(op)
    elif op.name == "func.return":
        for position, value in enumerate(op.operands):
            _verify_memref(value.type, f"result {position} of the host function")
    elif op.name not in _UPSTREAM_HOST_OPS:
        known = ", ".join([*_UPSTREAM_HOST_OPS, "fuse.launch", "fuse.group", *HOST_OPS, XLA_OP])
        raise InvalidProgram(f"the host function cannot hold '{op.name}'; its ops are {known}")
    for result in op.results:
        if isinstance(result.type, ir.MemRefType | ir.UnrankedMemRefType):
            _verify_memref(result.type, f"the result of '{op.name}'")
            view = host.view(result)
            assert view is not None
            _require(
                view.end <= view.storage.bytes or 0 in view.shape,
                f"this view ends at byte {view.end} of a buffer of {view.storage.bytes}",
            )


def _verify_group(op: ir.Operation, kernels: Kernels) -> None:
    verify_group(op)
    body = ops_in(op.regions[0].blocks[0])
    writes = any(BUFFER_USES.get(member.name) == "writes" for member in body)
    _require(writes, "a group must write something")
    for tensor in (result.type for member in body for result in member.results):
        _require(
            (element := format_of(tensor)).signless is element,
            f"integers in a group are signless, as in a kernel, and {tensor} is not",
        )
    if GroupOp(op).operator:
        attributes = {entry.name: entry.attr for entry in op.attributes["origin"]}
        with ir.InsertionPoint(op), op.location:
            call = create("fuse.torch", GroupOp(op).other_operands, (), attributes)
        try:
            verify_host_op(call)
        finally:
            call.erase()
    elif origin := get_attribute(op, "origin"):
        name = origin["kernel"].value
        _require(name in kernels, f"the module has no kernel @{name}, which this group came from")


def _verify_xla_op(op: ir.Operation) -> None:
    _require(
        isinstance(get_attribute(op, "stablehlo"), str)
        and all(isinstance(value.type, ir.MemRefType) for value in op.operands)
        and {*get_attribute(op, "reads"), *get_attribute(op, "writes")}
        == set(range(len(op.operands))),
        f"'{XLA_OP}' needs 'stablehlo', and memrefs that 'reads' and 'writes' list",
    )


def _verify_launch(op: ir.Operation, host: HostFunction, kernels: Kernels) -> None:
    _require(not len(op.results) and not len(op.regions), "a launch has no results and no regions")
    _require(
        isinstance(get_attribute(op, "kernel"), ir.FlatSymbolRefAttr),
        "a launch needs the attribute 'kernel = @name'",
    )
    _require(
        "grid" in op.attributes
        and isinstance(op.attributes["grid"], ir.DenseI32ArrayAttr)
        and len(op.attributes["grid"]) == 3,
        "a launch needs the attribute 'grid = array<i32: x, y, z>'",
    )
    launch = Launch(op)
    name = launch.kernel_name
    if name not in kernels:
        close = difflib.get_close_matches(name, kernels, n=1)
        hint = f"; did you mean @{close[0]}?" if close else ""
        raise InvalidProgram(f"the module has no kernel @{name}{hint}")
    _require(min(launch.grid) >= 0, f"the grid of @{name} is negative: {launch.grid}")
    _verify_options(launch)
    _require(isinstance(get_attribute(op, "fuse.tile", {}), dict), "fuse.tile must be a dictionary")
    for counters in (each for each in ("fuse.counts", "fuse.clears") if each in op.attributes):
        buffers = [n for n, value in enumerate(op.operands) if host.view(value)]
        position = get_attribute(op, counters)
        _require(
            type(position) is int and position in buffers,
            f"{counters} must be the position of a buffer among the launch's arguments",
        )
    signature = kernels[name].attributes["function_type"].value
    _require(not signature.results, f"@{name} returns a value, so it cannot be launched")
    _require(
        len(signature.inputs) == len(op.operands),
        f"@{name} takes {len(signature.inputs)} arguments, and the launch gives {len(op.operands)}",
    )
    for position, (value, wanted) in enumerate(zip(op.operands, signature.inputs, strict=True)):
        if not _fits(value.type, wanted):
            raise InvalidProgram(
                f"argument {position} of @{name} is {wanted}, and the launch gives {value.type}"
            )
        if host.view(value) is None:
            source = defining_op(value)
            _require(
                source is not None and source.name == "arith.constant",
                f"argument {position} of @{name} must be an arith.constant, since a program's "
                "scalars are static",
            )


def _fits(given: ir.Type, wanted: ir.Type) -> bool:
    if isinstance(wanted, ir.ShapedType):
        return False
    if not is_pointer(wanted):
        return bool(given == wanted)
    if not isinstance(given, ir.MemRefType):
        return False
    formats = {format_of(given).signless, format_of(wanted)}
    return len(formats) == 1 or formats == {I1, I8}


def _verify_options(launch: Launch) -> None:
    for name, value in launch.options.items():
        _require(
            isinstance(value, int | float | str | list | dict),
            f"the launch option '{name}' must be a number, a boolean or a string",
        )
        if name in _INTEGER_OPTIONS:
            low, high = _INTEGER_OPTIONS[name]
            _require(
                type(value) is int and low <= value <= high,
                f"{name} must be an integer from {low} to {high}, not {value}",
            )
        if name in ("num_warps", "num_ctas"):
            _require(_is_power_of_two(value), f"{name} must be a power of two, not {value}")


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1
