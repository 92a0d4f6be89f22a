"""Persistent programs and descriptors give the right values, and are picked where they pay."""

import itertools
from dataclasses import replace

import pytest
import torch

import opt_fuse
from large_layers import KINDS, emitted, gate_and_up, operands, oracle, product, tile_of
from launch_kernels import subtract
from layer_kernels import DEEPSEEK, LLAMA, capture_matmul, layers_of, matmul, optimized
from opt_fuse import Tile, kernels
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.dialects_ext.text.shim import triton_version
from opt_fuse.targets.cost.footprint import footprint
from opt_fuse.targets.cost.problems import plain_matmul
from opt_fuse.targets.cost.ranking import best_tile
from opt_fuse.targets.cost.search_space import variations
from opt_fuse.targets.gpus import GPUS
from opt_fuse.targets.tiles import ImpossibleTile, Tiles
from resized import optimized_quickly, summary
from stand_in import StandIn

COPIES = ":descriptor_loads=1:descriptor_stores=1"
PERSISTENT = "64x64x128:persistent=1"


def flat(arguments):
    return list(itertools.chain(*arguments))


def count(instructions, *opcodes):
    return sum(each.opcode.startswith(opcodes) for each in instructions)


@pytest.mark.parametrize(
    ("kind", "target", "knobs", "n"),
    [
        ("rowwise", "h100:2", COPIES, 136),
        ("blockwise", "h100:4", COPIES, 130),
        ("int8", "mi300x:2", "", 130),
        *(
            pytest.param(kind, target, knobs, 136, marks=pytest.mark.slow)
            for kind in KINDS
            for target, knobs in (("h100:4", COPIES), ("h100:5", ""), ("mi300x:4", ""))
        ),
    ],
)
def test_compiled_programs_go_through_ragged_tiles(kind, target, knobs, n):
    arguments = operands(kind, 150, n, 384, target)
    program = emitted(product(kind), arguments, target, PERSISTENT + knobs)
    assert program.host.launches[0].grid == (int(target.partition(":")[2]), 1, 1)
    assert ("tt.descriptor_store" in str(program)) == (knobs == COPIES and n % 8 == 0)
    result = program.run(*flat(arguments), executor="emulator")
    assert torch.equal(result, oracle(*arguments))


def test_a_store_in_place_gets_no_descriptor_and_no_pipeline_across_tiles():
    def function(x, w, y):
        return subtract(matmul(*x, *w).view(-1), y.view(-1), out=y.view(-1))

    x, w = operands("bfloat16", 100, 136, 256, "h100")
    y = torch.full((100, 136), 2, dtype=torch.bfloat16)
    program = emitted(function, (x, w, y), "h100:2", PERSISTENT + COPIES)
    assert program.launch_count == 1
    assert "tt.descriptor_store" not in str(program) and "tt.flatten" not in str(program)
    program.run(*x, *w, y)
    assert torch.equal(y, oracle(x, w) - 2)


@pytest.mark.parametrize("quantizes", ["input", "output"])
def test_side_stores_and_column_sweeps(quantizes):
    def function(x, w):
        if quantizes == "output":
            return kernels.quantize_fp8_rowwise(product("rowwise")(x, w))
        codes = kernels.quantize_fp8_rowwise(x[0])
        return *codes, product("rowwise")(codes, w)

    x, w = operands("rowwise", 150, 136, 256, "h100")
    x = x if quantizes == "output" else [x[0].bfloat16()]
    persistent, plain = (
        emitted(function, (x, w), "h100:2", tile) for tile in (PERSISTENT + COPIES, "64x64x128")
    )
    assert persistent.launch_count == 1
    for ours, theirs in zip(persistent.run(*x, *w), plain.run(*x, *w), strict=True):
        assert torch.equal(ours.float(), theirs.float())


def test_a_program_stays_right_through_text_and_on_another_gpu():
    arguments = operands("int8", 150, 136, 256, "h100")
    text = str(emitted(product("int8"), arguments, "h100:2", PERSISTENT + COPIES))
    program = opt_fuse.Program(parse_module(text.replace("h100:2", "a100")))
    result = program.run(*flat(arguments), executor="emulator")
    assert torch.equal(result, oracle(*arguments))


def test_a_new_batch_size_keeps_the_grid(tmp_path, monkeypatch):
    monkeypatch.setenv("OPT_FUSE_CACHE_DIR", str(tmp_path))
    for rows in (640, 513):
        arguments = operands("rowwise", rows, 256, 1024, "h100", weights=2)
        original = opt_fuse.capture(gate_and_up("rowwise"), *arguments, target="h100:2")
        program, is_quick = optimized_quickly(original, fusion="always")
        assert tile_of(program).persistent and is_quick == (rows == 513)
    assert summary(program) == summary(original.optimize("always"))
    assert torch.equal(*(each.run(*flat(arguments)) for each in (program, original)))


def test_torch_launches_it_with_no_allocator_from_the_user():
    arguments = operands("rowwise", 150, 136, 384, "h100")
    with StandIn("h100"):
        program = emitted(product("rowwise"), arguments, "h100", PERSISTENT + COPIES)
        result = program.run(*flat(arguments), executor="triton")
    assert torch.equal(result, oracle(*arguments))


def test_persistent_programs_do_not_specialize_warps():
    program = capture_matmul(512, 512, 512, "float16", "float16", "h100")
    with pytest.raises(ImpossibleTile, match="leave out the knobs of PersistentPrograms"):
        optimized(program, tile="128x64x64:persistent=1:descriptor_loads=1:warp_specialize=1")


@pytest.mark.parametrize("target", ["h100", "b200"])
def test_the_model_picks_both_for_large_fp8_layers(target):
    def pick(*sizes):
        problem = plain_matmul(*sizes, "float8_e4m3fn", "float8_e4m3fn", "NT")
        return best_tile(replace(problem, any_schedule=True), GPUS[target])[0]

    for n, k in LLAMA + DEEPSEEK:
        assert pick(4096, n, k).persistent and pick(4096, n, k).descriptor_loads, (n, k)
    assert not pick(256, 4096, 4096).persistent and not pick(512, 128, 128).persistent


def test_a_tile_for_a_users_own_kernel_asks_for_no_schedule():
    for m in (1, 16, 4096):
        assert not any(tile.extra for tile in opt_fuse.rank_tiles(m, 4096, 4096, "int8", "int8"))


@pytest.mark.parametrize(("lhs", "is_replaced"), [("float8_e4m3fn", True), ("bfloat16", False)])
def test_a_well_tiled_fp8_matmul_gains_descriptors(lhs, is_replaced):
    tile = opt_fuse.rank_tiles(4096, 4096, 4096, lhs, lhs)[0]
    program = capture_matmul(4096, 4096, 4096, lhs, lhs, "h100", tile).optimize()
    assert ("tt.descriptor_load" in str(program)) == is_replaced


def test_the_tuner_is_offered_the_plain_tile_and_the_persistent_one():
    problem = plain_matmul(4096, 4096, 4096, "float16", "float16", "NT")
    problem = replace(problem, any_schedule=True)
    plain = Tile.parse("128x128x64")
    persistent = plain.with_knobs(persistent=1, descriptor_loads=True)
    assert plain in variations(persistent, problem, GPUS["h100"])
    assert persistent in variations(plain, problem, GPUS["h100"])


@pytest.mark.skipif(triton_version() >= (3, 9), reason="it gives int8 the newer instruction")
def test_int8_on_b200_is_priced_as_the_instruction_that_it_gets():
    tile = "128x128x128:num_warps=8"
    (launch,) = optimized(
        capture_matmul(256, 256, 512, "int8", "int8", "b200"), tile=tile
    ).compile()
    problem = plain_matmul(256, 256, 512, "int8", "int8", "NT")
    is_grouped = footprint(problem, Tiles.of([Tile.parse(tile)]), GPUS["b200"]).grouped[0]
    assert is_grouped == (count(launch.listing.instructions, "IMMA") == 0)


def _sweep():
    for target, kind, m, (n, k) in itertools.product(
        ("h100", "b200"), KINDS[2:], (2048, 8192), LLAMA + DEEPSEEK
    ):
        is_quick = (kind, m, n, k) == ("rowwise", 2048, 6144, 4096)
        if (target, m, n) != ("b200", 2048, 576):  # It has fewer tiles than cores.
            yield pytest.param(target, kind, m, n, k, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("target", "kind", "m", "n", "k"), list(_sweep()))
def test_the_code_of_a_large_fp8_layer(target, kind, m, n, k):
    program = emitted(product(kind), operands(kind, m, n, k, target, device="meta"), target)
    (launch,), tile = program.compile(), tile_of(program)
    assert program.fitted() is program and (launch.spill_bytes, launch.excess) == (0, None)
    assert 0 < program.host.launches[0].grid[0] <= tile.persistent * GPUS[target].cores
    (loop,) = launch.listing.matrix_loops
    body = launch.listing.body(loop)
    assert count(body, "UTMALDG") == 2 and not count(body, "LDGSTS")
    assert count(body, "UTMASTG", "STG"), "one pipeline runs through all the tiles"
    assert "tensormap" not in launch.asm["ttgir"].partition("scf.for")[2]
    assert count(body, "WARPGROUP.DEPBAR") <= 3, "the matrix instructions run back to back"


@pytest.mark.parametrize("target", [pytest.param("h100", marks=pytest.mark.slow), "b200"])
def test_a_scale_for_each_column_does_not_spill(target):
    program = layers_of(target)["float8_e4m3fn-scaled"](4096, 4096, 4096).optimize()
    assert tile_of(program).persistent and program.fitted() is program
    assert [launch.spill_bytes for launch in program.compile()] == [0]
