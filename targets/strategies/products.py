"""The ways to multiply."""

from __future__ import annotations

from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Dots, Knob, Role
from opt_fuse.targets.tiles import Array, Tile, Tiles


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
        return None
