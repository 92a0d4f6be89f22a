import io

import pytest
import torch

import opt_fuse
from layer_kernels import capture_matmul, capture_w8a8
from opt_fuse import OptFuseError, Tile
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.runtime.program import Program
from opt_fuse.targets.store import FOLDER_VARIABLE
from opt_fuse.tools import fuse_run
from stand_in import StandIn


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    return tmp_path


def layer(m=20, target="a100"):
    return capture_w8a8(m, 32, 64, target)


def tiles_of(program):
    found = (get_attribute(launch.op, "fuse.tile") for launch in program.host.launches)
    return [Tile.from_dict(each) for each in found if each]


def never_called(program):
    raise AssertionError("something was timed")


def test_the_fastest_tile_is_stored_and_serves_its_bucket():
    timed = []

    def timer(program):
        timed.extend(tiles_of(program) if program.launch_count == 1 else [])
        return 5 if program.launch_count == 1 and len(timed) == 3 else 10 * program.launch_count

    log = io.StringIO()
    tuned = opt_fuse.tune(layer(), timer=timer, tiles=3, log=log)
    assert (tuned.microseconds, tuned.original_microseconds) == (5, 30)
    assert tiles_of(tuned.program) == tiles_of(layer(32).optimize()) == [timed[2]] != [timed[0]]
    assert tiles_of(layer().optimize("always")) == [timed[2]]
    assert not any("tun" in each.message for each in layer(33).optimize().remarks)
    assert not any("tun" in each.message for each in layer(target="l40s").optimize().remarks)
    assert log.getvalue().splitlines()[:-1] == list(tuned.log)
    assert len({line.partition(":")[0] for line in tuned.log}) == len(tuned.log)

    again = opt_fuse.tune(layer(32), timer=lambda program: 1, log=False)
    assert [line.partition(": ")[2] for line in again.log] == ["already tuned"]


@pytest.mark.parametrize("winner", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_timing_overrules_the_model_down_to_the_original(winner):
    program = layer()
    assert program.optimize().launch_count == 1
    tuned = opt_fuse.tune(program, timer=lambda each: 10 - (each.launch_count == winner), tiles=1)
    assert str(program.optimize()) == str(tuned.program)
    assert tuned.program.launch_count == winner
    assert bool(tiles_of(tuned.program)) == (winner == 2)
    assert any("tuning found" in each.message for each in tuned.program.remarks)
    assert program.optimize("always").launch_count == 1

    forced = opt_fuse.tune(program, timer=lambda each: each.launch_count, tiles=1, force=True)
    assert forced.program.launch_count == program.optimize().launch_count == 1


def test_a_candidate_with_wrong_values_is_never_timed(monkeypatch, capsys):
    evaluate = Program.evaluate

    def faulty(program, inputs):
        (result,) = evaluate(program, inputs)
        return [result + 1 if program.launch_count == 1 else result]

    monkeypatch.setattr(Program, "evaluate", faulty)
    timed = []
    tuned = opt_fuse.tune(
        layer(), timer=lambda each: timed.append(each) or each.launch_count, tiles=1
    )
    assert 1 not in [each.launch_count for each in timed]
    assert tuned.program.launch_count == layer().optimize().launch_count == 2
    assert len(tuned.rejected) == capsys.readouterr().err.count("warning:") == 3


def test_an_interrupted_run_stores_no_half_decision(store):
    def interrupted(program):
        if program.launch_count == 2:
            raise KeyboardInterrupt
        return 1

    with pytest.raises(KeyboardInterrupt):
        opt_fuse.tune(layer(), timer=interrupted, tiles=1)
    assert list(store.rglob("*.json")) == []


def test_a_terminal_shows_progress_and_given_tensors_are_used():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    tensors = torch.randn(20, 64).bfloat16(), torch.ones(32, 64).char(), torch.ones(32)
    opt_fuse.tune(layer(), *tensors, timer=lambda _: 1, tiles=1, log=(terminal := Terminal()))
    assert "0 timed, trying" in terminal.getvalue()
    with pytest.raises(opt_fuse.ArgumentError):
        opt_fuse.tune(layer(), *tensors[::-1], timer=never_called)


def test_what_cannot_be_tuned_says_why():
    with pytest.raises(OptFuseError, match="already optimized"):
        opt_fuse.tune(layer().optimize(), timer=never_called)
    with pytest.raises(ValueError, match="tiles must be a positive"):
        opt_fuse.tune(layer(), tiles=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_tuning_needs_a_gpu(root, capsys):
    with pytest.raises(OptFuseError, match="on a GPU, and there is none"):
        opt_fuse.tune(layer())
    assert fuse_run.main([str(root / "examples/w8a8_decode.mlir"), "--tune"]) == 1
    assert "--tune times kernels on a GPU" in capsys.readouterr().err


def test_fuse_run_tunes_through_tritons_driver(tmp_path, capsys):
    path = tmp_path / "product.mlir"
    path.write_text(str(capture_matmul(16, 16, 32, "int8", "int8", "a100")))
    with StandIn("a100", cost=lambda launch: 0.001 if launch.name == "fused_matmul" else 0.002):
        assert fuse_run.main([str(path), "--tune", "--check", "--executor=triton"]) == 0
    assert "2.0 us as written, 1.0 us tuned" in capsys.readouterr().err
    assert tiles_of(opt_fuse.load(path).optimize())
