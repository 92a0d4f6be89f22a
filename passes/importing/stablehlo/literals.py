"""The bytes of a StableHLO constant, such as the weights that an exported function closed over."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.expr import const
from opt_fuse.dialects_ext.stablehlo import pack_nibbles
from opt_fuse.passes.importing.stablehlo.elements import Element


def bytes_of_literal(literal: ir.DenseElementsAttr, element: Element) -> bytes:
    """As XLA lays it out in memory."""
    array = _bits_from_text(literal, element) if _has_no_buffer(element) else np.array(literal)
    return bytes((pack_nibbles(array) if element.is_nibble else array).tobytes())


def _has_no_buffer(element: Element) -> bool:
    """The bindings give arrays only of NumPy's own types."""
    return element.is_nibble or element.is_fp8 or element.format.name == "bf16"


def _bits_from_text(literal: ir.DenseElementsAttr, element: Element) -> Any:
    """MLIR prints a large literal as one hexadecimal string, and a small one number by number."""
    body, dtype = str(literal).removeprefix("dense<").partition(">")[0], f"<u{element.host.bytes}"
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype)
    bits = [
        int(number, 16) if number.startswith("0x") else const(float(number), element.format).bits
        for number in re.findall(r"[^\[\], ]+", body)
    ]
    return np.array(bits, dtype)
