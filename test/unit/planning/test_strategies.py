"""A schedule is one class. Nothing in opt-fuse names the ones that are added here."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch

import opt_fuse
from layer_kernels import capture_matmul, matmul, optimized
from opt_fuse import Tile
from opt_fuse.kernels import w8a8
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.passes.registry import load_plugin
from opt_fuse.runtime.disk_cache import cache_key
from opt_fuse.targets.gpus import GPUS
from opt_fuse.targets.store import Key, Store, Verdict
from opt_fuse.targets.strategies import PartialSums, TileOrder, chosen
from opt_fuse.targets.tiles import ImpossibleTile
from opt_fuse.tools import fuse_run
from opt_fuse.tools.fuse_report.build import build_report

H100 = GPUS["h100"]
SHAPE = 2048, 16384, 4096
"""The left operand fits in L2, so column-major order reads the right one once."""
SWAPPED = """
from opt_fuse.targets.strategies import Dots, Knob, Role

class Swapped(Dots):
    swapped = Knob(False)
    operands = Role.COLUMN, Role.ROW

    def is_chosen(self, tile):
        return tile.swapped

    def runs_on(self, gpu):
        return gpu.arch.backend == "cuda"
"""
ADDED = """
from opt_fuse.targets.strategies import Knob, PartialSums, TileOrder

class SharedCode(TileOrder):
    pass

class Atomic(PartialSums):
    atomic = Knob(False)

    def is_chosen(self, tile):
        return tile.atomic
"""


@pytest.fixture
def load():
    """Loads plugins for one test. A strategy is forgotten with its module."""
    yield load_plugin
    for name in [name for name in sys.modules if name.startswith("opt_fuse_plugin:")]:
        if name.endswith(("column_major.py", "swapped.py", "added.py")):
            del sys.modules[name]


@pytest.fixture
def plugin(root):
    return root / "test" / "support" / "column_major.py"


def codes(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator)


def test_an_order_is_priced_by_the_tiles_that_run_together(load, plugin):
    load(plugin)
    program = capture_matmul(16384, 16384, 8192, "int8", "int8", "h100")

    def seconds(knob):
        (cost,) = launch_costs(optimized(program, tile=f"128x128x128:{knob}").module, H100)
        return cost.seconds

    assert seconds("column_major=1") > 1.01 * seconds("group_m=8")
    # One group of all 128 rows is the same order.
    assert seconds("column_major=1") == pytest.approx(seconds("group_m=128"))


def test_the_model_chooses_an_order_where_it_is_faster(load, plugin):
    program = capture_matmul(*SHAPE, "int8", "int8", "h100")
    plain, key = optimized(program, retile=True), cache_key(program)
    load(plugin)
    ordered = optimized(program, retile=True)
    (before,), (after,) = (launch_costs(each.module, H100) for each in (plain, ordered))
    assert after.tile.column_major and after.seconds < before.seconds
    assert opt_fuse.rank_tiles(*SHAPE, "int8", "int8")[0].column_major
    assert not opt_fuse.rank_tiles(16, 4096, 4096, "int8", "int8")[0].column_major
    assert cache_key(program) != key


@pytest.mark.parametrize(
    ("knob", "rows", "columns"), [("column_major", 48, 16), ("group_m", 16, 48)]
)
def test_an_order_maps_programs_to_tiles(load, plugin, knob, rows, columns):
    load(plugin)
    a, b = codes(40, 64), codes(70, 64)
    program = optimized(opt_fuse.capture(matmul, a, b, target="h100"), tile=f"16x16x32:{knob}=1")
    expected = a.int() @ b.int().T
    assert torch.equal(program.run(a, b), expected)

    first_three = opt_fuse.parse(
        str(program).replace("array<i32: 15, 1, 1>", "array<i32: 3, 1, 1>")
    )
    done = torch.zeros_like(expected, dtype=torch.bool)
    done[:rows, :columns] = True
    assert torch.equal(first_three.run(a, b) == expected, done)


def test_an_order_is_reported(load, plugin):
    load(plugin)
    program = capture_matmul(*SHAPE, "int8", "int8", "h100")
    (target,) = build_report(program, "layer.mlir").targets
    assert target.after.kernels[0].tile.endswith(" column_major=1")
    assert any("column_major=True" in note.message for note in target.remarks)


def test_the_command_loads_an_order_as_a_plugin(plugin, tmp_path):
    (path := tmp_path / "in.mlir").write_text(str(capture_matmul(*SHAPE, "int8", "int8", "h100")))
    command = [sys.executable, "-m", "opt_fuse.tools.opt_fuse", path]
    done = subprocess.run([*command, "--load-pass-plugin", plugin], capture_output=True, text=True)
    assert "column_major = true" in done.stdout
    assert re.search(r"gets the tile .*column_major=True: predicted", done.stderr)


def test_a_strategys_knob_is_checked_stored_and_copied_like_any_other(load, plugin, tmp_path):
    with pytest.raises(ImpossibleTile, match="this one has .*column_major"):
        Tile.parse("64x64x64:column_major=1")
    load(plugin)
    tile = Tile.parse("64x64x64:column_major=1")
    assert Tile.parse("64x64x64:column_major=0") == Tile(64, 64, 64, 4, 3) != tile
    assert replace(tile, num_warps=8).column_major is True
    for each in (tile, Tile(1, 4, 64, 1, 1, split_k=2)):
        assert Tile.parse(str(each)) == each
    assert pickle.loads(pickle.dumps(tile)) == tile
    for each in (tile, Tile(64, 64, 64, 4, 3)):
        values = json.loads(json.dumps(asdict(each)))
        assert {Tile(**values), Tile.from_dict(values)} == {each}
    store, key = Store(H100, tmp_path), Key.of("problem", 1)
    store.put(key, Verdict(True, tile))
    assert store.get(key).tile == tile
    with pytest.raises(ImpossibleTile, match="column_major = 2 is impossible"):
        Tile.parse("64x64x64:column_major=2")


@pytest.mark.parametrize("m", [1, 20])
def test_the_plan_says_which_operand_of_a_dot_is_on_the_left(load, tmp_path, m):
    (path := tmp_path / "swapped.py").write_text(SWAPPED)
    load(path)
    x = torch.randn(m, 128, generator=torch.Generator().manual_seed(m)).bfloat16()
    tensors = x, codes(100, 128), torch.linspace(1, 2, 100)
    program = opt_fuse.capture(w8a8.linear, *tensors, target="h100")
    swapped = optimized(program, "always", tile="16x64x32:swapped=1")
    assert re.search(r"tt.dot .*tensor<64x32xi8> \* tensor<32x16xi8>", str(swapped))
    assert torch.equal(swapped.run(*tensors), program.run(*tensors))
    with pytest.raises(ImpossibleTile, match="Swapped does not run there"):
        optimized(program.retargeted("mi300x"), "always", tile="16x64x32:swapped=1")


def test_an_added_strategy_wins_only_where_it_is_chosen(load, tmp_path):
    (path := tmp_path / "added.py").write_text(ADDED)
    load(path)
    tile = Tile.parse("16x16x32:split_k=2:atomic=1")
    assert type(chosen(PartialSums, tile, H100)).__name__ == "Atomic"
    assert type(chosen(TileOrder, tile, H100)).__name__ == "GroupedOrder"


def test_a_split_that_cannot_be_emitted_is_an_error(load, tmp_path):
    (path := tmp_path / "added.py").write_text(ADDED)
    load(path)
    program = capture_matmul(16, 16, 256, "int8", "int8", "h100")
    with pytest.raises(ImpossibleTile, match="Atomic splits K with no second launch"):
        optimized(program, tile="16x16x32:split_k=2:atomic=1")


def test_fuse_run_loads_an_order_as_a_plugin(load, plugin, tmp_path):
    (path := tmp_path / "in.mlir").write_text(
        str(capture_matmul(16, 16, 64, "int8", "int8", "h100"))
    )
    assert fuse_run.main([str(path), "--load-pass-plugin", str(plugin)]) == 0
    assert Tile.parse("64x64x64:column_major=1").column_major
