"""What planning for buckets costs, by the cost model: an MLP against one planned for each M alone.

python benchmarks/bucket_cost.py
python benchmarks/bucket_cost.py --weights int4 --target mi300x --rows 257 4096 37
"""

import argparse
import runpy
import statistics
from pathlib import Path
from unittest import mock

import opt_fuse
from opt_fuse.passes.planning import buckets, plan, workload
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.targets.gpus import gpu_named

MLP = runpy.run_path(str(Path(__file__).resolve().parent.parent / "examples" / "quantized_mlp.py"))


def predicted(programs):
    """The predicted seconds of each optimized program, and how many kernels they have in all."""
    for cached in (buckets.bucketed, workload.describe_bucket, plan.plan_kernel):
        cached.cache_clear()
    seconds, kernels = [], set()
    for program in programs:
        fused = program.optimize()
        costs = launch_costs(fused.module, gpu_named(fused.target))
        seconds.append(sum(cost.seconds for cost in costs))
        for launch in fused.host_plan.launches:
            kernels.add((launch.kernel.get_asm(use_local_scope=True), str(launch.options)))
    return seconds, len(kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--weights", choices=MLP["MLPS"], default="fp8-rowwise")
    parser.add_argument("--target", default="h100")
    parser.add_argument(
        "--rows", type=int, nargs=3, default=[1, 256, 1], metavar=("FIRST", "LAST", "STEP")
    )
    options = parser.parse_args()
    kind, target, (first, last, step) = options.weights, options.target, options.rows
    sizes = range(first, last + 1, step)
    x, *weights = MLP["mlp_arguments"](kind, last, 4096, 14336, target, "meta")

    def programs():
        return (opt_fuse.capture(MLP["MLPS"][kind], x[:m], *weights, target=target) for m in sizes)

    shared, kernels = predicted(programs())
    with mock.patch.object(buckets, "bucket_of", lambda rows: range(rows, rows + 1)):
        alone, _ = predicted(programs())
    ratios = [one / other for one, other in zip(shared, alone, strict=True)]
    worst, at = max(zip(ratios, sizes, strict=True))
    print(f"{kind} on {target}, {len(sizes)} sizes from {first} to {last}: {kernels} kernels")
    print(f"predicted time against a plan for each size: {statistics.geometric_mean(ratios):.4f}")
    print(f"at worst {worst:.3f}, at M = {at}")


if __name__ == "__main__":
    main()
