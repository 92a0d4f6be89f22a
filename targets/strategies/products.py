"""The ways to multiply."""

from __future__ import annotations

from collections.abc import Iterator

from opt_fuse.targets.cost.footprint import is_grouped
from opt_fuse.targets.cost.problems import FEW_ROWS, VECTOR_BYTES, Matmul
from opt_fuse.targets.cost.search_space import covering, powers
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Dots, Knob, Role
from opt_fuse.targets.tiles import Array, Tile, Tiles

_LONGEST_GEMV_BLOCK = 1 << 15
_LARGEST_TENSOR = 1 << 20


class DotsAsWritten(Dots):
    operands = Role.ROW, Role.COLUMN


class SwappedDots(Dots):
    """The weights are the left operand. Their rows fill `wgmma` where the tokens are too few, and
    it takes a left operand from registers, so unpacked weights do not go back to shared memory."""

    swap_operands = Knob(False)
    operands = Role.COLUMN, Role.ROW
    imprecise_terms = 128
    """An author's tile of few rows gets the older instruction, which adds fp8 products in f32."""

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.swap_operands

    def widen(self, space: Tiles, problem: Matmul, gpu: Gpu) -> Tiles:
        is_widened = problem.rhs.instructions and problem.rhs.bits < problem.dot_bits
        if (
            not problem.any_schedule
            or problem.column_sweeps
            or not (problem.m < FEW_ROWS * (1 + bool(problem.scaled_group)) or is_widened)
        ):
            return space
        wanted = is_grouped(space.block_n, space.num_warps, gpu) & (space.persistent == 0)
        # With fewer than 16 columns, Triton emulates fp8.
        wanted &= (space.block_m >= 16) & (16 * space.num_warps <= space.block_n)
        return space.also(wanted, swap_operands=1)

    def variations(self, tile: Tile, problem: Matmul, gpu: Gpu) -> Iterator[Tile]:
        """Without `wgmma`, it changes only which scales each thread holds."""
        if problem.any_schedule and problem.m <= 16 <= tile.block_m and not tile.gemv:
            yield tile.with_knobs(swap_operands=not tile.swap_operands)


class Gemv(Dots):
    """No matrix instruction: weights go straight to registers, and each thread adds its own."""

    gemv = Knob(False)
    operands = Role.COLUMN, Role.ROW
    on_matrix_units = False

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.gemv

    def misfit(self, tile: Tile, problem: Matmul, gpu: Gpu) -> str | None:
        if not problem.exact_products:
            return "only a matrix instruction rounds as this dot does"
        if tile.block_m * tile.block_n * tile.block_k > _LARGEST_TENSOR:
            return "its products are more than a Triton tensor may hold"
        return None

    def widen(self, space: Tiles, problem: Matmul, gpu: Gpu) -> Tiles:
        """One row, and weights that each thread can load as whole vectors and use as they are."""
        rhs = problem.rhs
        is_direct = rhs.along_k and rhs.vector_bytes == VECTOR_BYTES and not rhs.instructions
        has_one_sum = not (problem.k_group or problem.column_sweeps)
        if not (problem.m == 1 and problem.exact_products and is_direct and has_one_sum):
            return space
        whole = min(covering(problem.k), _LONGEST_GEMV_BLOCK)
        tiles = Tiles.product(
            block_m=[1],
            block_n=powers(1, min(covering(problem.tiled_n), 64)),
            block_k=powers(max(32, whole // 8), whole),
            num_warps=[2, 4, 8],
            num_stages=[1],
            gemv=[1],
        )
        vectors = tiles.block_k * rhs.bits / 8 / VECTOR_BYTES
        threads = tiles.num_warps * gpu.arch.warp_size
        # A row is at least a warp's loads, and no thread is without one.
        is_full = (vectors >= gpu.arch.warp_size) & (vectors * tiles.block_n >= threads)
        return space + tiles.where(is_full)
