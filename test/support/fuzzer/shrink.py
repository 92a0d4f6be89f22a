"""Reduces a failing program to a small one that fails in the same way."""

from fuzzer.check import Settings
from fuzzer.choices import Choices
from fuzzer.generators import generate


def shrink(verdict, check, attempts=300):
    """Return choices to their simplest options, in ever smaller sets, while the failure stays."""
    tried = {(verdict.source, verdict.settings)}

    def accept(case):
        nonlocal verdict
        choices = Choices(fixed=case)
        program = generate(choices)
        key = program.source(), Settings.draw(choices, program)
        if key in tried or len(tried) > attempts:
            return False
        tried.add(key)
        simpler = check(Choices(fixed=case))
        if simpler.failure == verdict.failure:
            verdict = simpler
        return simpler is verdict

    def without(names):
        dropped = set(names) - {"generator"}
        return {name: value for name, value in verdict.case.items() if name not in dropped}

    before = None
    while verdict.case != before:
        before = verdict.case
        for name in reversed([name for name in before if name.endswith((".stage", ".hazard"))]):
            accept(without([name]))
        size = len(verdict.case)
        while size := size // 2:
            names = [name for name in verdict.case if not name.endswith(".stage")]
            for start in range(0, len(names), size):
                accept(without(names[start : start + size]))
    return verdict
