"""What the evaluator reports about a kernel."""

from __future__ import annotations

from opt_fuse.support.errors import OptFuseError


class EvaluationError(OptFuseError):
    """A launch has no defined result, or none that the evaluator can compute."""


class PoisonError(EvaluationError):
    """An undefined value reached a store, an address or a branch."""


class OutOfBounds(EvaluationError):
    """A store or an atomic falls outside its buffer."""


class RaceError(EvaluationError):
    """The result depends on the order in which programs run."""


class SpinLoop(EvaluationError):
    """A loop waits for another program, which never comes when programs run in lockstep."""


class AssertionFailed(EvaluationError):
    """The condition of a `tl.device_assert` is false."""


class Unsupported(EvaluationError):
    """An op, a library function or an instruction that the evaluator does not know."""


class MemoryLimit(EvaluationError):
    """The launch needs more working memory than the evaluator may take."""
