"""Which of Triton's launch options a new kernel must keep, and which it may choose afresh."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opt_fuse.dialects_ext.refusals import Reason

Options = Mapping[str, Any]

_SCHEDULING = {
    *("num_warps", "num_stages", "num_ctas", "maxnreg", "launch_cooperative_grid", "launch_pdl"),
    *("waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint"),
    *("sched4reg", "min_shared_mem", "clc", "wgp_cu_mode"),
}
_IN_THE_IR = {
    *("debug", "sanitize_overflow", "supported_fp8_dtypes", "deprecated_fp8_dot_operand_dtypes"),
    *("default_dot_input_precision", "allowed_dot_input_precisions"),
    "max_num_imprecise_acc_default",
    "enable_fp_fusion",  # Raising marks each op that it affects.
}
_CHANGE_VALUES = {
    "enable_reflect_ftz": True,
    "allow_flush_denorm": False,
    "extern_libs": {},
    "ptx_version": None,
    "ptx_options": "",
}
"""The options that apply to a whole kernel and can change its values, with their defaults."""

UNKNOWN_OPTION = Reason(
    "unknown-option",
    "The launch has an option that may change its values in a way that opt-fuse does not know.",
    "Launch the kernel without that option",
)
OPTIONS_DIFFER = Reason(
    "options-differ",
    "The launches differ in an option that changes values, and one kernel has one setting of it.",
    "Give both launches the same setting",
)


def value_options(options: Options) -> dict[str, Any]:
    """Those of a launch's options that its replacement must have too. Raises a `Refusal`."""
    if unknown := options.keys() - _SCHEDULING - _IN_THE_IR - _CHANGE_VALUES.keys():
        name = min(unknown)
        raise UNKNOWN_OPTION(f"it is launched with {name}={options[name]!r}")
    return {
        name: options[name]
        for name, default in _CHANGE_VALUES.items()
        if options.get(name, default) != default
    }


def common_options(first: Options, second: Options) -> Options:
    """The value options of a kernel that does the work of two. Raises a `Refusal`."""
    for name in sorted({*first, *second}):
        one, other = (each.get(name, _CHANGE_VALUES.get(name)) for each in (first, second))
        if one != other:
            raise OPTIONS_DIFFER(f"{name} is {one!r} in one and {other!r} in the other")
    return first
