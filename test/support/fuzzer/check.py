"""Generates one program, optimizes it, and says what went wrong."""

import contextlib
import linecache
import math
import os
import re
import signal
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import opt_fuse
from compiled import compiled_mismatches, compiles
from differential import mismatches, outputs, refusals
from fuzzer.generators import generate
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.passes.framework import Policy
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.select_tiles import SelectTiles
from opt_fuse.runtime.torch.eager import evaluate_launches
from opt_fuse.targets.tiles import ImpossibleTile

CPU_SECONDS = 60
"""A program that takes longer counts as a hang."""

EMULATED_CPU_SECONDS = 300
"""The limit where both programs are also compiled, and emulated once for each setting."""

MOST_EMULATED = 10_000
"""A forced tile can give so many programs that emulating them would take minutes."""

EMULATED = ("", "h100", "mi300x", "a100", "l40s")
_AMD_FP8 = {
    "float8_e4m3fn": "float8_e4m3fnuz",
    "float8_e5m2": "float8_e5m2fnuz",
    "float8e4nv": "float8e4b8",
    "float8e5": "float8e5b16",
}


@dataclass
class Verdict:
    case: dict
    source: str
    hazards: list
    settings: object
    failure: str = ""
    """The kind of failure, which shrinking preserves. Empty if there is none."""
    detail: str = ""
    before: int = 0
    after: int = 0
    raised: int = 0
    rewritten: int = 0
    """How many of the original launches gave way to an emitted kernel."""
    operators: tuple = (0, 0)
    """The calls of torch, before and after."""
    bitwise: bool = True
    """Whether every output had to keep its bits."""
    emulated: bool = False
    """Whether the compiled code of both programs ran."""
    refusals: list = field(default_factory=list)
    reached: set = field(default_factory=set)
    """The lines of the raiser that ran, where a campaign traces them."""


class _Failure(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    """How a program is optimized."""

    fusion: str
    target: str
    tile: str
    """Forced on every dot, and every group is emitted afresh. Empty for the default pipeline."""
    through_text: bool
    emulate: bool = False
    """Whether to compare the compiled code as well."""

    @staticmethod
    def draw(choices, program):
        choices.scope = ""
        emulated = choices.given("emulate", *EMULATED)
        choices.scope = "settings."
        targets = filter(program.suits, ["h100", "h100", "b200", "mi350x", "a100", "mi300x"])
        tile = ""
        if choices.chance("forced", 3):
            blocks = (choices.pick(axis, 32, 16, 64, 128) for axis in "mn")
            tile = "{}x{}x{}:group_m={}:split_k={}:descriptor_loads={}".format(
                *blocks,
                choices.pick("k", 32, 64, 128),
                choices.pick("group", 8, 1, 2, 3),
                choices.pick("split", 1, 1, 1, 1, 1, 1, 2, 3),
                choices.pick("descriptors", 0, 0, 0, 1),
            )
            if "split_k=1:" not in tile:
                tile += f":one_launch={choices.pick('one launch', 1, 1, 0)}"
            tile += f":persistent={choices.pick('persistent', 0, 0, 1)}"
            tile += f":descriptor_stores={choices.pick('descriptor stores', 0, 0, 0, 1)}"
            tile += f":dependent_launch={choices.pick('dependent launch', 1, 1, 1, 0)}"
        fusion = choices.pick("fusion", *["always"] * 7, "auto")
        target = choices.pick("target", *targets)
        through_text = not tile and choices.chance("text", 16)
        if tile:
            tile += choices.pick("dots", "", "", ":swap_operands=1", ":swap_operands=1", ":gemv=1")
            tile += f":word_loads={choices.pick('word loads', 0, 1, 1, 1)}"
            tile += f":groups_per_trip={choices.pick('groups to a trip', 1, 2, 4)}"
        return Settings(fusion, emulated or target, tile, through_text, bool(emulated))

    def source(self, program):
        """The program's text, with the kind of fp8 that the target has."""
        if self.target != "mi300x":
            return program.source()
        return re.sub(r"float8\w+", lambda name: _AMD_FP8.get(name[0], name[0]), program.source())

    def optimize(self, program):
        if self.tile:
            forced = SelectTiles(Policy(self.fusion), retile=True, tile=self.tile)
            passes = [forced if p.name == forced.name else p for p in default_pipeline(self.fusion)]
            module = clone_module(program.module)
            with contextlib.suppress(ImpossibleTile):
                return opt_fuse.Program(module, run_pipeline(module, passes).remarks)
        return program.optimize(self.fusion)


def check(choices, compile=False):
    program = generate(choices)
    settings = Settings.draw(choices, program)
    verdict = Verdict(choices.case, settings.source(program), program.hazards, settings)
    seconds = EMULATED_CPU_SECONDS if settings.emulate else CPU_SECONDS
    try:
        with _time_limit(seconds), mock.patch.dict(os.environ, OPT_FUSE_RAISE_INTERNAL_ERRORS="1"):
            _run(program, verdict, settings, compile)
    except _Failure as failure:
        verdict.failure, verdict.detail = failure.args
    return verdict


def _run(program, verdict, settings, compile):
    with _stage("the original"):
        module = load_source(verdict.source)
        arguments = module["inputs"]()
        # Two cores give each persistent program several tiles.
        target = settings.target + ":2" * ("persistent=1" in settings.tile)
        original = opt_fuse.capture(module["program"], *arguments, target=target)
        if program.is_checked_in_eager:
            with evaluate_launches(target):
                expected = outputs(module["program"], arguments)
        else:
            expected = outputs(original.run, arguments)
    with _stage("optimizing"):
        optimized = settings.optimize(original)
        guarantees = optimized.guarantees
    _count(verdict, original, optimized)
    for remark in optimized.remarks:
        if remark.name == "internal-error":
            raise _Failure("internal error", str(remark))
    if broken := program.broken_promise(original, optimized):
        raise _Failure(*broken)
    if settings.through_text:
        with _stage("reading the text back"):
            text = str(optimized)
            optimized = opt_fuse.parse(text)
            again = str(settings.optimize(optimized))
        if again != text:
            raise _Failure("no fixed point", "optimizing a second time changes the text")
    with _stage("the optimized program"):
        actual = outputs(optimized.run, arguments)

    # The generator knows what each output depends on, so a loose guarantee cannot hide a fault.
    # The evaluator contracts nothing, so only a sum whose order matters may change a bit.
    matrices = {"result": program.results, "argument": program.arguments}
    bounded = {
        each: matrices[each.kind][each.position].buffer for each in guarantees if not each.exact
    }
    loosened = [guarantee for guarantee, buffer in bounded.items() if buffer.reordered]
    verdict.bitwise = not loosened
    if found := mismatches(expected, actual, loosened):
        kind = "wrong bits" if found[0].guarantee.exact else "out of bound"
        raise _Failure(kind, "\n".join(map(str, found)))
    for guarantee, buffer in bounded.items():
        if not buffer.may_be_bounded:
            raise _Failure("needless bound", str(guarantee))
    if compile:
        with _stage("compiling"):
            excesses = [launch.excess for launch in optimized.compile() if launch.excess]
        if (
            excesses
            and not settings.tile
            and not any(launch.excess for launch in original.compile())
        ):
            raise _Failure("cannot launch", excesses[0])
    # Assembly that mixes the lanes of a pack is defined for one layout, which is the compiler's.
    if settings.emulate and "mixed-lanes" not in program.hazards:
        _compare_compiled(verdict, original, optimized, arguments)


def _compare_compiled(verdict, original, optimized, arguments):
    with _stage("compiling"):
        programs = sum(math.prod(launch.grid) for launch in optimized.host.launches)
        if not compiles(original) or programs > MOST_EMULATED:
            return
        if any(launch.excess for launch in optimized.compile()) and verdict.settings.tile:
            return
    with _stage("the emulator"):
        found = compiled_mismatches(original, optimized, arguments)
    verdict.emulated = True
    if found:
        raise _Failure("compiled code differs", "\n".join(found))


def _count(verdict, original, optimized):
    refused = refusals(optimized)
    verdict.before, verdict.after = original.launch_count, optimized.launch_count
    verdict.refusals = [remark.name for remark in refused]
    verdict.raised = verdict.before - sum(each.pass_name.startswith("raise-") for each in refused)
    kept = sum("fuse.tile" not in launch.op.attributes for launch in optimized.host.launches)
    verdict.rewritten = verdict.before - kept
    verdict.operators = original.operator_count, optimized.operator_count


def load_source(source):
    """Run generated text as a module. Triton reads a kernel's source back through `linecache`."""
    filename = "<generated>.py"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    module = {"__name__": "generated"}
    exec(compile(source, filename, "exec"), module)
    return module


@contextlib.contextmanager
def _stage(name):
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {name}, at {Path(frame.filename).name}:{frame.name}"
        raise _Failure(kind, "".join(traceback.format_exception(error, limit=-6))) from error


@contextlib.contextmanager
def _time_limit(seconds):
    def expire(*_):
        raise TimeoutError(f"no result after {seconds} s")

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
