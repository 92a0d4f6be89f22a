"""The `opt-fuse` command."""

from __future__ import annotations

import sys
from pathlib import Path


def main() -> int:
    from opt_fuse.dialects_ext.errors import OptFuseError
    from opt_fuse.dialects_ext.reader import parse_module, print_module
    from opt_fuse.passes.framework import Policy
    from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
    from opt_fuse.passes.registry import build_pass

    files = [a for a in sys.argv[1:] if not a.startswith("-")]
    flags = [a.lstrip("-").partition("=")[::2] for a in sys.argv[1:] if a[0] == "-" and a != "-"]
    settings = {k: v for k, v in flags if k in ("target", "fusion")}
    fusion = Policy(settings.get("fusion", "auto"))
    try:
        passes = [build_pass(k, v, {"fusion": fusion}) for k, v in flags if k not in settings]
        module = parse_module(Path(files[0]).read_text() if files else sys.stdin.read())
        report = run_pipeline(module, passes or default_pipeline(fusion), settings.get("target"))
    except OptFuseError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for remark in report.remarks:
        print(remark, file=sys.stderr)
    print(print_module(module), end="")
    return 0
