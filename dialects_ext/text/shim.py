"""Adapts IR text between the `tt` dialect in jaxlib and the one in each Triton release.

The two are built from different commits, and neither generic form nor bytecode is stable between
them, so they exchange custom-form text. Each function takes any release's spelling, keeps every
line on its line, and leaves strings and comments alone.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable

from opt_fuse.dialects_ext.bindings import tt
from opt_fuse.support.versions import require_supported

BARRIER = "ttg.barrier"
"""The op of `tl.debug_barrier()`. jaxlib has no `ttg`, so there it is an unregistered op."""

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|//.*')
_PLACEHOLDER = re.compile("\0([0-9]+)\0")

_WRAPPED_DESCRIPTOR = re.compile(r"(!tt\.tensordesc<|>, <)tensor<(\w+)>>")
_BARE_DESCRIPTOR = re.compile(r"(!tt\.tensordesc<|tt\.make_tensor_descriptor .*>, <)(\d\w+)>")
_CUSTOM_BARRIER = re.compile(r"\b(?:gpu\.barrier|ttg\.barrier [a-z_|]+)")
_GENERIC_BARRIER = re.compile(r'^(\s*)"ttg\.barrier"\(\) : \(\) -> \(\)', re.MULTILINE)
_CAT = re.compile(r"%([\w.$-]+) = tt\.cat (\S+, \S+) : tensor<(\d+)x(\S+)> -> (tensor<\S+>)")
_GRID_DEPENDENCY = re.compile(r"\btt\.grid_dependency_(wait|launch_dependents)\b")
_GRID_DEPENDENCY_ASSEMBLY = (
    r'tt.elementwise_inline_asm "griddepcontrol.\1; // unused $0" '
    '{constraints = "=r", packed_element = 1 : i32, pure = false} -> i32'
)
"""Triton 3.9 has ops for what earlier releases write as assembly, which all of them compile."""
_REORDER = re.compile(r"(tt\.reshape \S+) allow_reorder")

_ACCESS = re.compile(r"(\btt\.(?:load|store|descriptor_load) [^:\n]*?)( : .*)")
_POLICY = re.compile(r"cachePolicy = #tt\.cache_policy<([^>]*)>(?:, )?")
_HINT = re.compile(r" ?\b(cache|eviction)(?:Modifier|Policy|_modifier|_policy) = (\w+)")
_DEFAULT_HINTS = {"cache": "none", "eviction": "evict_normal"}


@functools.cache
def triton_version() -> tuple[int, int]:
    require_supported("triton")
    import triton

    major, minor = re.findall("[0-9]+", triton.__version__)[:2]
    return int(major), int(minor)


def from_triton(text: str) -> str:
    """Text that any Triton or jaxlib printed, as the installed jaxlib parses it."""

    def adapt(code: str) -> str:
        code = _WRAPPED_DESCRIPTOR.sub(r"\1\2>", code)
        code = _CUSTOM_BARRIER.sub(f'"{BARRIER}"() : () -> ()', code)
        code = _GRID_DEPENDENCY.sub(_GRID_DEPENDENCY_ASSEMBLY, code)
        code = _CAT.sub(_join_and_flatten, code)
        if not _takes(tt.ReshapeOp, "allow_reorder"):
            code = _REORDER.sub(r"\1", code)
        return _respell_hints(code, as_attribute=_takes(tt.LoadOp, "cachePolicy"))

    return _outside_strings(text, adapt)


def to_triton(text: str, version: tuple[int, int] | None = None) -> str:
    """Text that jaxlib printed, as the installed Triton, or the given release, parses it."""
    release = version or triton_version()

    def adapt(code: str) -> str:
        if release < (3, 8):
            code = _BARE_DESCRIPTOR.sub(r"\1tensor<\2>>", code)
        return _respell_hints(code, as_attribute=release >= (3, 9))

    barrier = "gpu.barrier" if release < (3, 7) else "ttg.barrier all"
    return _outside_strings(_GENERIC_BARRIER.sub(rf"\1{barrier}", text), adapt)


@functools.cache
def _takes(op_class: type, attribute: str) -> bool:
    return attribute in inspect.signature(op_class).parameters


def _join_and_flatten(cat: re.Match[str]) -> str:
    """Later jaxlibs have no `tt.cat`. Its order is unspecified, so plain concatenation will do."""
    result, operands, size, element, whole = cat.groups()
    pairs, halves = f"tensor<{size}x2x{element}>", f"tensor<2x{size}x{element}>"
    return (
        f"%pairs.{result} = tt.join {operands} : tensor<{size}x{element}> -> {pairs} "
        f"%halves.{result} = tt.trans %pairs.{result} {{order = array<i32: 1, 0>}} "
        f": {pairs} -> {halves} "
        f"%{result} = tt.reshape %halves.{result} : {halves} -> {whole}"
    )


def _outside_strings(text: str, adapt: Callable[[str], str]) -> str:
    if "\0" in text:  # No parser takes this, and its error should point at the text as it is.
        return text
    hidden: list[str] = []

    def hide(match: re.Match[str]) -> str:
        hidden.append(match[0])
        return f"\0{len(hidden) - 1}\0"

    adapted = adapt(_STRING_OR_COMMENT.sub(hide, text))
    return _PLACEHOLDER.sub(lambda match: hidden[int(match[1])], adapted)


def _respell_hints(code: str, as_attribute: bool) -> str:
    """Write the cache hints of loads and stores as keywords, or as one `cachePolicy`."""

    def respell(access: re.Match[str]) -> str:
        head, tail = access.groups()
        hints = _DEFAULT_HINTS | dict(_HINT.findall(head))
        if hints == _DEFAULT_HINTS and "cachePolicy" not in head:
            return access[0]
        operands, _, rest = _HINT.sub("", _POLICY.sub("", head)).partition(" {")
        attributes = [others] if (others := rest.removesuffix("}").rstrip(", ")) else []
        if as_attribute:
            policy = f"cache_modifier = {hints['cache']}, eviction_policy = {hints['eviction']}"
            attributes.insert(0, f"cachePolicy = #tt.cache_policy<{policy}>")
        else:
            for hint, keyword in (("cache", "cacheModifier"), ("eviction", "evictionPolicy")):
                if hints[hint] != _DEFAULT_HINTS[hint]:
                    operands += f" {keyword} = {hints[hint]}"
        return operands + (f" {{{', '.join(attributes)}}}" if attributes else "") + tail

    return _ACCESS.sub(respell, code)
