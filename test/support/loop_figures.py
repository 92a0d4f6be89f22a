"""Reads from a matmul's compiled code what bounds its speed at small batch sizes."""

import math
import re
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from opt_fuse import Tile
from opt_fuse.dialects_ext.bindings import walk
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.numerics.formats import format_of, shape_of
from opt_fuse.targets.compile import CompiledLaunch, compile_kernel
from opt_fuse.targets.cost.footprint import resident_programs
from opt_fuse.targets.gpus import gpu_named

_PRODUCT = re.compile(r"IDP|v_dot")
_FP8 = re.compile(r"E[45]M[23]|UTCQMMA|_fp8|_bf8|f8f6f4")
_BARRIER = re.compile(r"BAR|s_barrier")
_PREFETCH = re.compile(r"CCTL\S*PF|UBLKPF")
_ASYNC = re.compile(r"LDGSTS|UTMALDG")
_READS_SHARED = re.compile(r"[HIQ]GMMA|UTC\w*MMA")
_RING = re.compile(r"local_alloc\s*: \(\) -> !ttg.memdesc<(\d+)x((?:\d+x){2,})")


@dataclass(frozen=True)
class Figures:
    compiled: CompiledLaunch
    tile: Tile | None
    """None for an author's kernel."""
    programs: int
    loop: tuple
    """The instructions of the K loop. Where that is unrolled, those from the first load to the
    last product."""
    has_loop: bool
    trip_bytes: float
    """The weights that one program takes in one trip of that loop."""
    trip_products: int
    weight_bytes: float
    """All of the layer's."""

    @property
    def ipb(self):
        """Thread-instructions in the K loop for each byte of weights."""
        # An unrolled loop counts against all that a program takes.
        whole = 0 if self.has_loop else self.weight_bytes / self.programs
        threads = self._warps * self.compiled.gpu.arch.warp_size
        return len(self.loop) * threads / max(self.trip_bytes, whole)

    @property
    def flight_kb(self):
        """The most weights that can be on their way at once, averaged over all the cores."""
        compiled, gpu = self.compiled, self.compiled.gpu
        resident = resident_programs(gpu, compiled.registers, compiled.shared_bytes, self._warps)
        running = min(self.programs, resident * gpu.cores)
        return min(running * self._ahead * self.trip_bytes, self.weight_bytes) / gpu.cores / 1024

    @property
    def per_product(self):
        """The same instructions, for each 1024 products of the dots."""
        return self.ipb * self.trip_bytes / self.trip_products * 1024

    @property
    def whole_ipb(self):
        """For a kernel with no loop, the same of all its instructions."""
        return self.ipb * len(self.compiled.listing.instructions) / len(self.loop)

    @property
    def has_native_fp8(self):
        return any(each.is_matrix and _FP8.search(each.opcode) for each in self.loop)

    @property
    def has_descriptors(self):
        return any(each.opcode.startswith("UTMALDG") for each in self.loop)

    @property
    def is_dependent(self):
        """Whether it may start before the launch ahead of it has ended."""
        return (
            self.compiled.kernel.metadata.launch_pdl
            and "griddepcontrol.wait" in self.compiled.asm["ptx"]
        )

    @property
    def requests_weights_first(self):
        """Whether a prefetch, or loads of a whole trip's weights, come before any barrier."""
        first = list(
            takewhile(lambda x: not _BARRIER.match(x.opcode), self.compiled.listing.instructions)
        )
        loaded = (
            16
            * sum(each.is_wide_load for each in first)
            * self._warps
            * self.compiled.gpu.arch.warp_size
        )
        return loaded >= self.trip_bytes or any(_PREFETCH.match(each.opcode) for each in first)

    @property
    def _warps(self):
        return self.compiled.kernel.metadata.num_warps

    @property
    def _ahead(self):
        """How many trips' loads are out. An instruction that reads shared memory holds a slot."""
        rings = _RING.findall(self.compiled.asm["ttgir"])
        if not rings or not any(_ASYNC.match(each.opcode) for each in self.loop):
            return 1
        slots = int(max(rings, key=lambda ring: math.prod(map(int, ring[1].split("x")[:-1])))[0])
        return max(1, slots - any(_READS_SHARED.match(each.opcode) for each in self.loop))


def _multiplies(instruction):
    return instruction.is_matrix or bool(_PRODUCT.match(instruction.opcode))


def figures_of(program, n, k, bits, weights_on_left=False, fitted=True):
    """Of the launch that multiplies the most, for N x K weights of so many bits."""
    program = program.fitted() if fitted else program
    kernels, found = kernels_of(program.module), []
    for launch in program.host.launches:
        tile = get_attribute(launch.op, "fuse.tile", {})
        kernel = kernels[launch.kernel_name]
        elements, products = _dot_sizes(kernel, weights_on_left or tile.get("swap_operands", False))
        # Of kernels with no dot, the product is the one that has the weights.
        merit = elements, max(math.prod(shape_of(each.type)) for each in launch.operands)
        if tile and not elements:
            elements = min(tile["block_n"], n) * min(tile["block_k"], k)
        # An author's GEMV may load a word once for each of its fields.
        share = n * k * bits / 8 / math.prod(launch.grid)
        taken = elements * bits / 8 or min(_largest_loads(kernel), share)
        found.append((merit, taken, products, launch, kernel))
    _, taken, products, launch, kernel = max(found, key=lambda each: each[:2])
    with program.module.context:
        compiled = compile_kernel(kernel, gpu_named(program.target), launch.options)
    (loop, has_loop), programs = _main_loop(compiled.listing), math.prod(launch.grid)
    tile = (knobs := get_attribute(launch.op, "fuse.tile")) and Tile.from_dict(knobs)
    return Figures(compiled, tile, programs, loop, has_loop, taken, products, n * k * bits / 8)


def _dot_sizes(kernel, on_left):
    """The weights, and the products, of the dots of one trip."""
    by_loop = {}
    for op in walk(kernel):
        if op.name in ("tt.dot", "tt.dot_scaled"):
            loop, (left, right) = op.parent.operation, (shape_of(x.type) for x in op.operands[:2])
            sizes = np.array([math.prod(left if on_left else right), math.prod(left) * right[-1]])
            by_loop[loop] = by_loop.get(loop, 0) + sizes * get_attribute(
                loop, "tt.loop_unroll_factor", 1
            )
    in_loops = [sizes for loop, sizes in by_loop.items() if loop.name == "scf.for"]
    return max(map(tuple, in_loops or by_loop.values()), default=(0, 0))


def _largest_loads(kernel):
    """Their bytes together. A GEMV's are its weights."""
    types = (op.result.type for op in walk(kernel) if op.name == "tt.load")
    sizes = [math.prod(shape_of(each)) * format_of(each).bytes for each in types]
    return sum(size for size in sizes if size == max(sizes))


def _main_loop(listing):
    """The innermost loop with the most products, or else loads, and whether it is still a loop."""

    def count(loop, counts):
        return sum(map(counts, listing.body(loop)))

    everything = listing.instructions
    counts = _multiplies if any(map(_multiplies, everything)) else lambda x: x.is_global_load
    if loops := [loop for loop in listing.loops if count(loop, counts)]:
        inner = [a for a in loops if not any(a.start <= b.start < b.stop < a.stop for b in loops)]
        return listing.body(max(inner, key=lambda loop: count(loop, counts))), True
    loads = [at for at, each in enumerate(everything) if each.is_global_load]
    products = [at for at, each in enumerate(everything) if _multiplies(each)]
    return (everything[loads[0] : products[-1] + 1] if products else everything), False
