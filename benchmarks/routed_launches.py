"""Count the GPU calls of mixture-of-experts layers, at the sizes of Qwen3 30B A3B."""

import argparse
import functools
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "test" / "support"))

from routed_layers import Sizes, flag_gems, library, liger

MAKERS = {"the library, fp8": library} | {
    f"flag-gems, {kind}": functools.partial(flag_gems, kind=kind)
    for kind in ("fp8", "int8", "block fp8")
}
LAYERS = {
    f"{name}, {'sorted' if is_sorted else 'unsorted'}": functools.partial(make, is_sorted=is_sorted)
    for name, make in MAKERS.items()
    for is_sorted in (True, False)
} | {"liger-kernel, bf16, by offsets": liger}


def calls(program):
    return str(program.launch_count + program.operator_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=["h100", "mi300x"])
    parser.add_argument("--m", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sizes = Sizes(options.m, top_k=8, experts=128, width=2048, hidden=768)
    heads = ["layer", "as written", "`always`", *(f"`auto`, {it}" for it in options.targets)]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for name, make in LAYERS.items():
        programs = [make(sizes, target=it, device="meta").capture(it) for it in options.targets]
        row = [programs[0], programs[0].optimize("always"), *(it.optimize() for it in programs)]
        print("| " + " | ".join([name, *map(calls, row)]) + " |", flush=True)


if __name__ == "__main__":
    main()
