"""A fuzzer for everything that reads a user's file: the reader, the version shim and the passes.

Each case is a valid file with a few mutations, chosen by its seed. It must be refused with a
located error, or go through the pipeline to output that a second run leaves as it is.
"""

import argparse
import io
import os
import random
import re
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

if __name__ == "__main__":  # With one thread, this process forks its children itself.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"

from opt_fuse.dialects_ext import verifier  # noqa: E402
from opt_fuse.dialects_ext.text import shim  # noqa: E402
from opt_fuse.dialects_ext.text.reader import parse_module, print_module, read_text  # noqa: E402
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline  # noqa: E402
from opt_fuse.support.errors import InvalidProgram, OptFuseError  # noqa: E402
from opt_fuse.support.isolation import Crash, call_isolated  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]
SEED_PATTERNS = ("examples/*.mlir", "test/lit/**/*.mlir", "test/lit/**/*.ttir")
CPU_SECONDS = 20
GOOD_OUTCOMES = ("refused", "accepted")

TOKEN = re.compile(rb'"[^"\n]*"|[%@#!^]?[A-Za-z_][\w.]*|%\d+|-?\d+(?:\.\d+(?:e[-+]\d+)?)?|\S')
CONSTANT = rb"(?:(?<=constant )|(?<=dense<)|(?<=i32: )|(?<== ))-?\d+"
NUMBERS = [0, 1, 2, 3, -1, -7, 16, 127, 4097, 99999, 2**31 - 1, -(2**31), 2**31, 2**63 - 1, 10**30]
TYPES = [b"i1", b"i4", b"i8", b"ui8", b"i32", b"i64", b"index", b"f16", b"bf16", b"f32", b"f8E5M2"]
SCRAPS = [b"\0", b"\xff", b"\r", b'"', b"\\", b"(" * 300, b"{", b"}", b"?x", b"\xef\xbb\xbf", b"//"]


def seed_files(paths=()):
    """Each valid piece of these files, or of the examples and the lit tests, smallest first."""
    paths = paths or [path for pattern in SEED_PATTERNS for path in ROOT.glob(pattern)]
    pieces = (piece for path in paths for piece in path.read_bytes().split(b"\n// -----\n"))
    bare = {
        re.sub(rb"(?m)^\s*//.*\n", b"", piece) for piece in pieces if b"expected-error" not in piece
    }
    return sorted((piece for piece in bare if b"func" in piece), key=lambda text: (len(text), text))


def _replace(data, pattern, choose, rng):
    found = list(re.finditer(pattern, data))
    if not found:
        return data
    match = rng.choice(found)
    return data[: match.start()] + choose(match, found) + data[match.end() :]


def _mutate(data, others, rng):
    lines = data.split(b"\n")
    here, there, cut = (
        rng.randrange(len(lines)),
        rng.randrange(len(lines)),
        rng.randint(0, len(data)),
    )
    foreign_line = rng.choice(rng.choice(others).split(b"\n"))
    number = str(rng.choice(NUMBERS)).encode()

    def like_another(match, found):
        return rng.choice(found)[0]

    def everywhere(pattern, new):
        # One change made consistently is far likelier to pass the verifier and reach the passes.
        old = rng.choice(re.findall(pattern, data) or [b""])
        return re.sub(pattern, lambda match: new if match[0] == old else match[0], data)

    mutations = [
        lambda: data[:cut],
        lambda: data[:cut] + rng.choice(SCRAPS) + data[cut:],
        lambda: data[:cut] + rng.randbytes(1) + data[cut + 1 :],
        lambda: b"\n".join(lines[:here] + lines[here + 1 :]),
        lambda: b"\n".join([*lines[:here], lines[there], *lines[here:]]),
        lambda: b"\n".join([*lines[:here], foreign_line, *lines[here:]]),
        lambda: _replace(data, TOKEN, lambda match, found: b"", rng),
        lambda: _replace(data, TOKEN, like_another, rng),
        lambda: _replace(data, rb"%\w+", like_another, rng),
        lambda: _replace(data, rb"\b(?:arith|math|tt|fuse)\.\w+", like_another, rng),
        lambda: _replace(data, rb"\w+ = [^,}]+(?:, )?", lambda match, found: b"", rng),
        lambda: _replace(data, rb"(?<== )[^,}]+(?=[,}])", like_another, rng),
        lambda: _replace(data, rb"(?<![\w%])-?\d+", lambda match, found: number, rng),
        lambda: _replace(data, CONSTANT, lambda match, found: number, rng),
        lambda: everywhere(rb"(?<![\w%.])\d+|(?<=x)\d+(?=x)", number),
        lambda: everywhere(rb"(?<=[x< ])(?:[if]\d+|bf16)\b", rng.choice(TYPES)),
    ]  # fmt: skip
    # The later ones keep more files valid, so they are drawn more often.
    return rng.choices(mutations, weights=[1] * 8 + [3] * 8)[0]()


def mutated_file(seed, seeds):
    rng = random.Random(seed)
    data = rng.choice(seeds)
    for _ in range(rng.choice([1, 1, 1, 1, 2, 3])):
        data = _mutate(data, seeds, rng)
    return data


def _optimized(module, fusion):
    run_pipeline(module, default_pipeline(fusion))
    return print_module(module)


def _refused(error):
    return "refused" if error.where else f"an error with no location: {error}"


def outcome(data, fusion):
    """One of `GOOD_OUTCOMES`, or what went wrong."""
    try:
        raw = data.decode(errors="replace")
        for release in ((3, 6), (3, 9)):
            if shim.to_triton(shim.from_triton(raw), release).count("\n") != raw.count("\n"):
                return "the shim moved a line"
        try:
            module = parse_module(read_text(io.BytesIO(data), "case.mlir"), "case.mlir")
        except InvalidProgram as error:
            return _refused(error)
        try:
            output = _optimized(module, fusion)
        except OptFuseError as error:
            # A pass may refuse the input, but what it leaves must verify.
            frames = traceback.extract_tb(error.__traceback__)
            if any(frame.filename == verifier.__file__ for frame in frames):
                raise
            return _refused(error)
        if _optimized(parse_module(output, trusted=True), fusion) != output:
            return "a second run changed the output"
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"
    return "accepted"


def try_case(seed, seeds):
    data = mutated_file(seed, seeds)
    result = call_isolated(outcome, data, ("always", "auto")[seed % 2], cpu_seconds=CPU_SECONDS)
    if isinstance(result, Crash):
        result = "a hang" if result.out_of_time else f"a crash: {result.cause}"
    return data, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: examples and lit tests")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, default=ROOT / "build" / "mutated")
    arguments = parser.parse_args()
    seeds, tally, start = seed_files(arguments.files), Counter(), time.monotonic()
    outcome(seeds[-1], "always")  # Each child then inherits what the passes import.
    for seed in range(arguments.first, arguments.first + arguments.count):
        data, result = try_case(seed, seeds)
        tally[result if result in GOOD_OUTCOMES else "faults"] += 1
        if result not in GOOD_OUTCOMES:
            arguments.keep.mkdir(parents=True, exist_ok=True)
            (path := arguments.keep / f"{seed}.mlir").write_bytes(data)
            print(f"{path}: {result[:200]}", flush=True)
        if (done := tally.total()) % 1000 == 0:
            print(f"{done} files, {tally['faults']} faults", file=sys.stderr, flush=True)
    print(
        f"{arguments.count} files from {len(seeds)} seeds in {time.monotonic() - start:.0f} s: "
        f"{tally['refused']} refused, {tally['accepted']} accepted, {tally['faults']} faults"
    )
    return 1 if tally["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
