"""Sets a Hugging Face decoder layer at Llama 8B's sizes beside eager torch's and Inductor's.

    python benchmarks/whole_layers.py [--families llama] [--forms int8-dynamic] [--rows 1 256]

For each it gives the GPU calls, the bytes that they read and write, and the time to compile with
empty caches. On a GPU it also times all three. With none, the layer is on meta tensors, and
Inductor is stopped once it has scheduled its Triton kernels for CPU tensors. Last, a model of
--layers layers is optimized and compiled on meta tensors. The exit status is 1 if a case fails.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import opt_fuse
from opt_fuse.runtime.devices import LaunchSite, launch_site
from opt_fuse.runtime.tuning.timing import time_calls, time_in_graph

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "test" / "support"))

import hf_layers  # noqa: E402

PATIENCE_SECONDS = 300
"""How long a case waits for the others to finish compiling, before it is timed."""


@dataclass
class Figures:
    calls: int
    megabytes: float
    compile_s: float | None = None
    """Of the processor, or on a GPU of the clock for the whole first call."""
    kernels: int | None = None
    """What the GPU ran, by torch's profiler. One call of a library may be several."""
    python_us: float | None = None
    graph_us: float | None = None
    error: float | None = None
    """The norm of the difference from eager's result, over the norm of that result."""


@dataclass(frozen=True)
class Case:
    family: str
    form: str
    rows: int
    cached: int = 0

    def layer(self, device: Any, sizes: dict[str, int] = hf_layers.LLAMA_8B) -> hf_layers.Layer:
        return hf_layers.layer(self.form, self.rows, self.family, sizes, device, self.cached)

    def __str__(self) -> str:
        cache = f", {self.cached} cached" if self.cached else ""
        return f"{self.family}, {self.form}, M = {self.rows}{cache}"


def counted(program: opt_fuse.Program) -> Figures:
    """Each call reads and writes each of its tensors once."""
    total = 0
    for step in program.host_plan.steps:
        for positions in (step.reads, step.writes):
            for view in {step.views[position] for position in positions}:
                total += min(math.prod(view.shape) * view.format.bytes, view.end - view.offset)
    return Figures(program.launch_count + program.operator_count, total / 1e6)


def processor_seconds() -> float:
    """With that of child processes, such as the assembler."""
    return sum(os.times()[:4])


class Scheduled(Exception):
    """Stops Inductor before it writes code."""


@contextlib.contextmanager
def counting_inductor(figures: Figures, stops: bool) -> Iterator[None]:
    from torch._inductor import config, scheduler

    def count(nodes: list[Any]) -> list[Any]:
        sizes = [
            node.get_read_write_buffers_sizes()
            for node in nodes
            if not isinstance(node, scheduler.NopKernelSchedulerNode)
        ]
        figures.calls += sum(size > 0 for size in sizes)
        figures.megabytes += sum(sizes) / 1e6
        if stops:
            raise Scheduled
        return nodes

    with config.patch(_post_fusion_custom_pass=count, cpu_backend="triton", compile_threads=1):
        yield


def without_a_gpu(case: Case, target: str) -> dict[str, Figures]:
    layer, start = case.layer("meta"), processor_seconds()
    with hf_layers.int_mm_as_on_a_gpu():
        original = layer.capture(target)
    fused = original.optimize()
    fused.compile()
    found = {"eager": counted(original), "inductor": Figures(0, 0), "opt-fuse": counted(fused)}
    found["opt-fuse"].compile_s = processor_seconds() - start
    layer, start = case.layer("cpu"), processor_seconds()
    as_on_a_gpu = mock.patch(
        "torchao.kernel.intmm._int_scaled_matmul_cpu", lambda a, b, by: torch._int_mm(a, b) * by
    )
    with counting_inductor(found["inductor"], stops=True), as_on_a_gpu:
        try:
            torch.compile(layer, fullgraph=True)(*layer.args)
        except Exception:
            if not found["inductor"].calls:
                raise
    found["inductor"].compile_s = processor_seconds() - start
    return found


def on_the_gpu(case: Case, ready: Any, turn: Any) -> dict[str, Figures]:
    """Cases compile side by side, and once all are `ready` they take turns to be timed."""
    try:
        found, calls = compiled(case.layer("cuda"))
    finally:
        with contextlib.suppress(threading.BrokenBarrierError):
            ready.wait(PATIENCE_SECONDS)
    with turn:
        for name, call in calls.items():
            measure(found[name], call, launch_site())
    return found


def compiled(
    layer: hf_layers.Layer, executor: str = "auto"
) -> tuple[dict[str, Figures], dict[str, Callable[[], Any]]]:
    """The figures that need no timing, and a warm call of each contender."""
    fused = opt_fuse.fuse(layer, strict=True, executor=executor)
    functions, expected = {"eager": layer}, layer(*layer.args).float()
    found = {"eager": counted(layer.capture(None))}
    if expected.is_cuda:
        torch.compiler.reset()
        figures, theirs = Figures(0, 0), torch.compile(layer, fullgraph=True)
        start = time.perf_counter()
        try:
            with counting_inductor(figures, stops=False):
                theirs(*layer.args)
        except Exception as error:
            print(f"Inductor fails on this layer: {str(error)[:300]}")
        else:
            figures.compile_s = time.perf_counter() - start
            functions["inductor"], found["inductor"] = theirs, figures
    start = time.perf_counter()
    fused(*layer.args)
    seconds = time.perf_counter() - start
    functions["opt-fuse"], found["opt-fuse"] = fused, counted(fused.program(*layer.args))
    found["opt-fuse"].compile_s = seconds
    for name, function in functions.items():
        difference = function(*layer.args).float() - expected
        found[name].error = float(difference.norm() / expected.norm())
    return found, {name: functools.partial(it, *layer.args) for name, it in functions.items()}


def measure(figures: Figures, call: Callable[[], object], site: LaunchSite) -> None:
    figures.python_us = 1000 * time_calls(site, [lambda: [call() for _ in range(5)]], 3)[0] / 5
    is_real = site.device.type == "cuda"
    if not (is_real and waits_for_the_gpu(call)):
        figures.graph_us = statistics.median(time_in_graph(site, [call] * 3))
    if is_real:
        with contextlib.suppress(RuntimeError):  # A machine may not let the profiler start.
            figures.kernels = profiled_kernels(call)


def profiled_kernels(call: Callable[[], object]) -> int | None:
    with torch.profiler.profile() as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events()) or None


def waits_for_the_gpu(call: Callable[[], object]) -> bool:
    """Then no graph can hold it. torchao's eager int8 matmul prints its operand to a string."""
    torch.cuda.synchronize()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(each.message) for each in caught)


def whole_model(form: str, layers: int, target: str) -> dict[str, Figures]:
    """One step of decoding, from the embedding to the head, with a KV cache."""
    (step, args), start = hf_layers.decoding_step(form, layers), processor_seconds()
    with hf_layers.int_mm_as_on_a_gpu():
        original = opt_fuse.capture(step, *args, target=target)
    fused = original.optimize()
    fused.compile()
    found = {"eager": counted(original), "opt-fuse": counted(fused)}
    found["opt-fuse"].compile_s = processor_seconds() - start
    return found


def with_empty_caches(case: Callable[..., Any], *args: Any) -> dict[str, Figures] | str:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in ("OPT_FUSE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[name] = os.path.join(folder, name)
        try:
            return case(*args)
        except Exception:
            return traceback.format_exc(-8)


def results(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Figures] | str]]:
    """Each case has a process of its own."""
    context = multiprocessing.get_context("spawn")
    choices = itertools.product(options.families, options.forms, options.rows)
    cases = [Case(*each, options.cached) for each in choices]
    with context.Manager() as shared:
        for first in range(0, len(cases), options.jobs):
            batch = cases[first : first + options.jobs]
            run, more = without_a_gpu, (options.target,)
            if torch.cuda.is_available():
                run, more = on_the_gpu, (shared.Barrier(len(batch)), shared.Lock())
            with ProcessPoolExecutor(len(batch), context) as pool:
                futures = [pool.submit(with_empty_caches, run, case, *more) for case in batch]
                for case, future in zip(batch, futures, strict=True):
                    yield str(case), future.result()
    for form in options.forms[:1] if options.layers else ():
        with ProcessPoolExecutor(1, context) as pool:
            future = pool.submit(
                with_empty_caches, whole_model, form, options.layers, options.target
            )
            yield f"llama, {options.layers} layers, {form}, M = 1", future.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    quantized = hf_layers.QUANTIZED
    parser.add_argument("--families", nargs="*", default=["llama"], choices=hf_layers.FAMILIES)
    parser.add_argument("--forms", nargs="+", default=quantized, choices=list(hf_layers.FORMS))
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 256], help="values of M")
    parser.add_argument("--cached", type=int, default=0, help="earlier tokens in a KV cache")
    parser.add_argument("--layers", type=int, default=32, help="of the whole model, or 0 for none")
    parser.add_argument("--target", default="h100", help="the GPU to plan for where there is none")
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile side by side")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if options.jobs < 1 or min(options.layers, options.cached, *(m - 1 for m in options.rows)) < 0:
        parser.error("--jobs and --rows must be positive, and --layers and --cached not negative")
    if options.cached and {"gpt2", "t5"} & set(options.families):
        parser.error("--cached is for the families that have rotary embeddings")
    has_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if has_gpu else "There is no GPU, so nothing is timed.")
    columns = list(asdict(Figures(0, 0)))[: None if has_gpu else 3]
    print(f"| layer | by | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    saved, failed = {}, False
    for name, found in results(options):
        if isinstance(found, str):
            print(f"{name} fails:\n{found}", flush=True)
            failed = True
            continue
        saved[name] = {by: asdict(figures) for by, figures in found.items()}
        for by, figures in saved[name].items():
            cells = ["" if figures[it] is None else f"{figures[it]:.4g}" for it in columns]
            print(f"| {name} | {by} | {' | '.join(cells)} |", flush=True)
        if options.json:
            options.json.write_text(json.dumps(saved, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
