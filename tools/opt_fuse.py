"""The `opt-fuse` command. Nothing heavy is imported until the arguments are known to be good."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence

from opt_fuse.tools.driver.arguments import Arguments, parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. Given `argv`, it runs in this process."""
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    if argv is not None:
        return _run(arguments, lambda reproducer: None)

    from opt_fuse.tools.driver.supervisor import supervise

    # NumPy's pool of threads would only keep the reader from forking.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    return supervise(lambda announce: _run(arguments, announce), arguments.file)


def _run(arguments: Arguments, announce: Callable[[object], None]) -> int:
    from opt_fuse.support.versions import UnsupportedVersion

    try:
        from opt_fuse.tools.driver.session import run
    except (UnsupportedVersion, ImportError) as error:
        print(f"opt-fuse: error: {error}", file=sys.stderr)
        return 1
    return run(arguments, announce)


if __name__ == "__main__":
    sys.exit(main())
