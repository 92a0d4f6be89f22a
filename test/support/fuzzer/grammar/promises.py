"""What must hold of a launch although no value on the evaluator can show it."""

import re
import struct
from dataclasses import dataclass

from fuzzer.grammar.types import BF16, F16, F32, F64

OPTIONS_THAT_CHANGE_VALUES = {
    "nvidia": {"enable_reflect_ftz": False, "ptx_options": "--fmad=false"},
    "amd": {"allow_flush_denorm": True},
}
_NAMES = [name for options in OPTIONS_THAT_CHANGE_VALUES.values() for name in options]


@dataclass(frozen=True)
class Launch:
    kernel: str
    options: dict
    scalars: list
    """The type and the Python value of each annotated argument."""


def as_launched(type, number):
    """The value that Triton's launcher passes for an annotated argument."""
    if not type.is_float:
        return type.wrap(number)
    code = {F16: "e", BF16: "f", F32: "f", F64: "d"}[type]
    packed = struct.pack("<" + code, float(number))
    return struct.unpack("<" + code, b"\0\0" + packed[2:] if type == BF16 else packed)[0]


def broken(launches, original, optimized):
    """The kind and the detail of the first broken promise, or None."""
    for written, captured in zip(launches, original.host.launches, strict=True):
        passed = [original.host.scalar(operand) for operand in captured.operands]
        for type, number in written.scalars:
            expected = as_launched(type, number)
            if not any(each is not None and _same(type, expected, each) for each in passed):
                return "wrong scalar", f"{number} as {type} is {expected}, but {passed} is passed"
    options = {each.kernel: _changing_values(each.options) for each in launches}
    names = [launch.kernel_name for launch in optimized.host.launches]
    for launch in optimized.host.launches:
        # An emitted kernel is named after its authors, unless two groups happen to share it.
        authors = re.findall(r"kernel\d+", launch.kernel_name)
        for author in authors if names.count(launch.kernel_name) == 1 else ():
            if options[author] != _changing_values(launch.options):
                detail = f"{author} has {options[author]}, and its new launch {launch.options}"
                return "changed option", detail
    return None


def _same(type, expected, passed):
    if type.is_float:
        return expected == passed or (expected != expected and passed != passed)
    return isinstance(passed, int) and expected == type.wrap(passed)


def _changing_values(options):
    return {name: options[name] for name in _NAMES if name in options}
