"""Which lines of the raiser generated programs reach, to show what a generator never writes."""

import ast
import contextlib
import sys
from pathlib import Path

from opt_fuse.passes import raising

_FOLDER = Path(raising.__file__).parent


@contextlib.contextmanager
def traced():
    """Gives a set, and adds to it the file name and the number of each line that runs."""
    reached, folder = set(), str(_FOLDER)

    def on_line(frame, event, _):
        reached.add((frame.f_code.co_filename[len(folder) + 1 :], frame.f_lineno))
        return on_line

    def on_call(frame, event, _):
        return on_line if frame.f_code.co_filename.startswith(folder) else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield reached
    finally:
        sys.settrace(previous)


def statements():
    """The file name, the line numbers and the first line of each simple statement in a function."""
    for path in sorted(_FOLDER.glob("*.py")):
        text = path.read_text()
        lines = text.splitlines()
        functions = (n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.FunctionDef))
        nodes = {node for function in functions for node in ast.walk(function) if _is_simple(node)}
        for node in sorted(nodes, key=lambda node: node.lineno):
            yield path.name, range(node.lineno, node.end_lineno + 1), lines[node.lineno - 1].strip()


def _is_simple(node):
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant)
    is_compound = hasattr(node, "body") or hasattr(node, "cases")
    return isinstance(node, ast.stmt) and not (is_compound or isinstance(node, ast.Nonlocal))


def report(reached):
    every = list(statements())
    missed = [
        f"{name}:{numbers[0]}: {text}"
        for name, numbers, text in every
        if not any((name, number) in reached for number in numbers)
    ]
    head = f"{len(every) - len(missed)} of the raiser's {len(every)} statements ran. These did not:"
    return "\n  ".join([head, *missed])
