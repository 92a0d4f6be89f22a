"""How a card's result compares with the emulator's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpu_run.worker import Fields

_EXAMPLES = 8


def agreement(
    on_card: np.ndarray,
    emulated: Sequence[np.ndarray],
    is_exact: bool,
    inputs: Sequence[np.ndarray] = (),
) -> Fields:
    """`emulated` has a result for each corner of the settings, and first the default's.

    An element is outside if it is below them all or above them all, so where they agree it must
    have their bits. In an exact case that is wrong. The bits of a NaN are counted apart.
    """
    card, corners = on_card.ravel(), np.stack([each.ravel() for each in emulated])
    with np.errstate(invalid="ignore"):
        is_nan, are_nan = card != card, corners != corners
    place, places = _places(card), _places(corners)
    is_between = ((places <= place) & ~are_nan).any(0) & ((places >= place) & ~are_nan).any(0)
    outside = ~np.where(is_nan, are_nan.any(0), is_between)
    both_nan, differs = is_nan & are_nan[0], place != places[0]
    ulps = np.where(
        is_nan | are_nan[0], 0, np.maximum(place, places[0]) - np.minimum(place, places[0])
    )
    fields = {
        "is_exact": is_exact,
        "elements": len(card),
        "different": int((differs & ~both_nan).sum()),
        "other_nan_bits": int((differs & both_nan).sum()),
        "outside": int(outside.sum()),
        "most_ulps": int(ulps.max()),
        "mean_ulps": float(ulps.mean()),
    }
    if outside.any():
        fields["status"] = "wrong" if is_exact else "outside"
        fields["note"] = f"{outside.sum()} of {len(card)} elements are not what the emulator allows"
    if differs.any():
        shown = np.flatnonzero(outside if outside.any() else differs)
        lanes = [each.ravel() for each in inputs if each.shape == on_card.shape]
        fields["examples"] = [
            {
                "index": int(i),
                "inputs": [_spelled(each[i]) for each in lanes],
                "card": _spelled(card[i]),
                "emulator": [_spelled(each) for each in corners[:, i]],
            }
            for i in shown[:: -(-len(shown) // _EXAMPLES)]
        ]
    return fields


def _places(numbers: np.ndarray) -> np.ndarray:
    """Unsigned integers in the numbers' order, in which neighbours are one apart."""
    bits = numbers.view(f"u{numbers.itemsize}")
    sign = bits.dtype.type(1 << 8 * numbers.itemsize - 1)
    if numbers.dtype.kind in "ub":
        return bits
    if numbers.dtype.kind == "i":
        return bits ^ sign
    return np.where(bits & sign, ~bits, bits | sign)


def _spelled(number: np.generic) -> str:
    return f"{number} (0x{number.tobytes()[::-1].hex()})"
