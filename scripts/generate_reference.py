"""Write docs/reference/ from the code. With --check, fail if a page there is out of date."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

import opt_fuse.dialects_ext
import opt_fuse.dialects_ext.host
import opt_fuse.passes
from opt_fuse.dialects_ext.group_ops import MEMBERS, GroupOp
from opt_fuse.dialects_ext.host import Launch
from opt_fuse.dialects_ext.host_ops import HOST_OPS
from opt_fuse.dialects_ext.stablehlo import XLA_OP, create_xla_op
from opt_fuse.dialects_ext.stored_plans import StoredPlans
from opt_fuse.passes import registry
from opt_fuse.passes.native import NATIVE_PASSES
from opt_fuse.passes.pipeline import DEFAULT_PIPELINE
from opt_fuse.passes.remarks import Reason

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "reference"
NOTICE = "<!-- Generated from the code by `make docs`. Edit the code, not this page. -->"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def passes_page() -> list[str]:
    order = ", ".join(f"[`{name}`](#{name})" for name in DEFAULT_PIPELINE)
    parts = [
        "# Passes",
        f"The default pipeline is {order}.",
        "Run one alone with `opt-fuse --NAME`, or with options as `--NAME='key=value key=value'`.",
    ]
    for name, cls in registry.all_passes().items():
        if cls.__module__.startswith("opt_fuse."):
            parts += [f"## {name}", registry.pass_help(cls)]
            rows = [
                [f"`{option.name}`", f"`{option.values}`", option.default and f"`{option.default}`"]
                for option in registry.describe_options(cls)
            ]
            parts += [table(["option", "values", "default"], rows)] if rows else []
    native = [[f"`{name}`", summary] for name, summary in NATIVE_PASSES.items()]
    return [
        *parts,
        "## MLIR's own passes",
        "These, and any other that jaxlib registers, mix freely with ours.",
        table(["pass", "effect"], native),
    ]


def ops_page() -> list[str]:
    def entries(meanings: dict[str, str | None]) -> list[str]:
        return [
            part
            for name, meaning in meanings.items()
            for part in (f"### `{name}`", inspect.cleandoc(meaning or ""))
        ]

    host = {"fuse.launch": Launch.__doc__, GroupOp.name: GroupOp.__doc__}
    return [
        "# The `fuse` dialect",
        "The ops print in MLIR's generic form, with their names in quotes.",
        "## In the host function",
        inspect.cleandoc(opt_fuse.dialects_ext.host.__doc__ or ""),
        "It holds `arith.constant`, `memref.alloc`, `memref.reinterpret_cast` and these ops.",
        *entries(host | HOST_OPS | {XLA_OP: create_xla_op.__doc__}),
        "## Beside the host function",
        *entries({opt_fuse.dialects_ext.host.PLAN: StoredPlans.__doc__}),
        "## Inside a group",
        *entries({name: member.__doc__ for name, member in MEMBERS.items()}),
    ]


def refusals_page() -> list[str]:
    modules = [
        module
        for package in (opt_fuse.dialects_ext, opt_fuse.passes)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    reasons = {
        dataclasses.astuple(value)
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, Reason)
    }
    rows = [[f"`{name}`", meaning, remedy] for name, meaning, remedy in sorted(reasons)]
    return [
        "# Refusals",
        "What opt-fuse cannot prove safe, or expects to be slower, runs as it was. The remark ends "
        "in `[pass:reason]`, and `--remarks-filter` selects by that.",
        table(["reason", "meaning", "what to do"], rows),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    pages = {"passes": passes_page(), "ops": ops_page(), "refusals": refusals_page()}
    stale = []
    for name, parts in pages.items():
        path, text = arguments.folder / f"{name}.md", "\n\n".join([NOTICE, *parts]) + "\n"
        if not arguments.check:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            stale.append(path)
            print(f"{path} is out of date; run `make docs`", file=sys.stderr)
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())
