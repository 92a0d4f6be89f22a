"""Finds in Triton's GPU IR what its back end is known to lower wrongly."""

from __future__ import annotations

import json
import re

_LAYOUT = re.compile(r"(#linear\d*) = #ttg\.linear<\{register = .*?, lane = (.*?), warp")
_REDUCTION = re.compile(r'"tt\.reduce"\(.*?axis = (\d+).*?\}\) : \((.*?)\) ->', re.DOTALL)


def mixes_rows(ttgir: str) -> bool:
    """Whether a reduction's lanes are not adjacent bits of the lane's number.

    Triton shuffles them as if they were. It makes such layouts by moving a reshape up to a load.
    """
    lanes = {name: json.loads(bases) for name, bases in _LAYOUT.findall(ttgir)}
    for given, type_ in _REDUCTION.findall(ttgir) if lanes else ():
        if layout := re.search(r"#linear\d*", type_):
            axis = int(given)
            for sliced in re.findall(r"dim = (\d+)", type_):
                axis += int(sliced) <= axis
            bits = [bit for bit, basis in enumerate(lanes[layout[0]]) if basis[axis]]
            if bits and bits[-1] - bits[0] >= len(bits):
                return True
    return False
