"""An emitted kernel keeps its plan through text, and a plan never outlives an edit."""

import base64
import json
import re
import zlib
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from layer_kernels import optimized
from opt_fuse.dialects_ext import stored_plans
from opt_fuse.dialects_ext.bindings import ir, walk
from opt_fuse.dialects_ext.builder import build
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.kernels import w8a8
from opt_fuse.passes import fit_tiles, raise_kernels
from opt_fuse.passes.framework import KernelPass
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.support.caches import BoundedCache
from opt_fuse.targets.gpus import GPUS
from opt_fuse.tools.fuse_report.build import build_report

H100 = GPUS["h100"]
X = torch.arange(1.0, 101.0)


@pytest.fixture(autouse=True)
def as_a_stranger(monkeypatch):
    """Plans are read as if another process had written them."""
    monkeypatch.setattr(stored_plans, "_printed_here", BoundedCache(0))
    stored_plans._writes.cache_clear()


@pytest.fixture
def raised(monkeypatch):
    """The names of the kernels that reach the raiser."""
    names, raise_launch = [], raise_kernels.raise_launch

    def spy(kernel, shape):
        names.append(kernel.attributes["sym_name"].value)
        return raise_launch(kernel, shape)

    monkeypatch.setattr(raise_kernels, "raise_launch", spy)
    return names


def refitted(program, target=None):
    """What `fitted` gives if each first tile spills. Nothing is compiled."""
    first = {launch.kernel_name for launch in program.host.launches}

    def compile_kernel(kernel, gpu, options):
        spills = kernel.attributes["sym_name"].value in first
        return mock.Mock(
            gpu=gpu, excess=None, asm={"ttgir": ""}, shared_bytes=0, spill_bytes=8 * spills
        )

    with mock.patch.object(fit_tiles, "compile_kernel", compile_kernel):
        return program.fitted(target)


def layer(m, n=64, k=256):
    generator = torch.Generator().manual_seed(k)
    x = torch.randn(m, k, generator=generator).bfloat16()
    return x, *w8a8.quantize_weights(torch.randn(n, k, generator=generator))


def fused_layer(**options):
    program = opt_fuse.capture(w8a8.linear, *layer(128, 128), target="h100")
    return optimized(program, "always", tile="128x128x32", **options)


def remarks(program, name):
    return [remark.message for remark in program.remarks if remark.name == name]


@triton.jit
def _scale(X, Y, by, n):
    i = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(Y + i, tl.load(X + i, i < n) * by + 1, i < n)


def scaled(x, by=3.0):
    y = torch.empty_like(x)
    _scale[(triton.cdiv(len(x), 32),)](x, y, by, len(x))
    return y


@pytest.fixture(scope="module")
def emitted():
    """The text of two emitted launches, which `always` merges."""
    program = opt_fuse.capture(lambda x: scaled(scaled(x), 5.0), X, target="h100")
    return str(optimized(program, "never", retile=True))


def test_no_emitted_kernel_reaches_the_raiser(raised):
    tensors = layer(128, 128)
    original = opt_fuse.capture(w8a8.linear, *tensors, target="h100")
    apart = opt_fuse.parse(str(optimized(original, "never", retile=True, tile="128x128x32")))
    moved = opt_fuse.parse(str(apart.optimize("never", "mi300x")))
    assert len(raised) == 3
    raised.clear()

    assert launch_costs(apart.module, H100)[1].operations == 2 * 128 * 128 * 256
    merged = [apart.optimize("always"), moved.optimize("always")]
    fitted = [refitted(apart), refitted(moved), refitted(apart.retargeted("a100"))]
    assert all(each.launch_count == 1 for each in merged)
    assert all(remarks(each, "gave-way") for each in fitted)
    for program in (*merged, *fitted):
        assert launch_costs(opt_fuse.parse(str(program)).module, H100)
        assert torch.equal(program.run(*tensors), original.run(*tensors))
        assert str(program).count('"fuse.plan"') == program.launch_count
    assert not raised


def test_the_report_raises_nothing_that_was_emitted(emitted, raised):
    (target,) = build_report(opt_fuse.parse(emitted), "emitted.mlir", fusion="always").targets
    assert (target.before.launches, target.after.launches, raised) == (2, 1, [])


def test_a_file_of_format_1_is_raised(root, raised):
    program = opt_fuse.load(root / "test" / "released" / "1" / "fused.mlir")
    fitted = refitted(program)
    assert raised == [program.host.launches[0].kernel_name]
    assert remarks(fitted, "gave-way") and not remarks(fitted, "stale-plan")


def test_equal_launches_share_a_small_plan_that_names_no_op():
    def stack(x, w, scales):
        for _ in range(4):
            x = w8a8.linear(x, w, scales)
        return x

    program = opt_fuse.capture(stack, *layer(1, 256), target="h100").optimize("always")
    (line,) = [line for line in str(program).splitlines() if '"fuse.plan"' in line]
    assert program.launch_count == 4 and len(line) < 2000
    assert set(re.findall("[a-z_]+", line)) == {"fuse", "plan", "code", "data", "sym_name"}


@pytest.mark.parametrize("inline_asm", [True, False])
def test_a_kernel_that_is_emitted_again_is_legalized_as_the_first_was(inline_asm):
    program = opt_fuse.parse(str(fused_layer(inline_asm=inline_asm)))
    fitted = refitted(program)
    (cost,) = launch_costs(fitted.module, H100)
    assert cost.tile != opt_fuse.Tile.parse("128x128x32")
    tile = "{block_m}x{block_n}x{block_k}".format(**cost.tile.as_dict())
    tile += "".join(f":{name}={value}" for name, value in list(cost.tile.as_dict().items())[3:])
    original = opt_fuse.capture(w8a8.linear, *layer(128, 128), target="h100")
    direct = optimized(original, "always", tile=tile, inline_asm=inline_asm)

    def ops(each):
        return sorted(op.name for op in walk(each.module.operation))

    assert ops(fitted) == ops(direct)
    assert ("inline_asm" in str(fitted)) == inline_asm


def test_a_kernel_that_was_not_legalized_stays_so():
    program = opt_fuse.capture(w8a8.linear, *layer(128, 128), target="h100")
    passes = default_pipeline("always", tile="128x128x32")[:-2]
    run_pipeline(program.module, passes)
    assert remarks(fitted := refitted(program), "gave-way")
    assert "nearbyint" in str(fitted) and "cvt.pack" not in str(fitted)


@triton.jit
def _sums_and_maxima(X, S, M):
    x = tl.load(X + tl.program_id(0) * 512 + tl.arange(0, 512))
    tl.store(S + tl.program_id(0), tl.sum(x))
    tl.store(M + tl.program_id(0), tl.max(x))


def test_a_kernel_that_is_emitted_again_keeps_each_guarantee():
    def both(x):
        sums, maxima = torch.empty_like(x[:, 0]), torch.empty_like(x[:, 0])
        _sums_and_maxima[(len(x),)](x, sums, maxima)
        return sums, maxima

    program = opt_fuse.capture(both, torch.ones(4096, 512), target="h100")
    program = optimized(program, retile=True)
    assert [each.exact for each in program.guarantees] == [False, True]
    assert remarks(fitted := refitted(program), "gave-way")
    assert fitted.guarantees == program.guarantees


EDITS = {
    "kernel": ("arith.mulf", "arith.subf"),
    "scalar": ("3.000000e+00", "7.000000e+00"),
    "aliasing": ("%alloc,", "%arg0,"),
    "option": ("enable_fp_fusion = false", "enable_fp_fusion = true"),
    "grid": (", 1, 1>", ", 2, 1>"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_to_the_text_is_never_undone(emitted, edit):
    assert edit[0] in emitted
    edited = opt_fuse.parse(emitted.replace(*edit))
    # Legalizing must not take the edited kernel for the one that was planned.
    again = edited.optimize("never").optimize("always")
    assert "changed after it was emitted" in remarks(again, "stale-plan")[0]
    assert torch.equal(again.run(X.clone()), edited.run(X.clone()))


def test_a_launch_may_be_given_other_buffers_of_the_same_kind(emitted, raised):
    edited = opt_fuse.parse(emitted.replace('"fuse.launch"(%alloc,', '"fuse.launch"(%arg0,'))
    assert torch.equal(edited.optimize("always").run(X), X * 5 + 1)
    assert not raised


def test_an_edit_by_a_pass_survives_another_tile():
    @dataclass(frozen=True)
    class Negate(KernelPass):
        def run(self, kernel, report):
            (store,) = [op for op in walk(kernel) if op.name == "tt.store"]
            with ir.InsertionPoint(store):
                store.operands[1] = build("arith.negf", [store.operands[1]], store.operands[1].type)

    program, tensors = fused_layer(), layer(128, 128)
    module = clone_module(program.module)
    with mock.patch.object(Negate, "name", "negate", create=True):
        run_pipeline(module, [Negate(), *default_pipeline()[-2:]])
    fitted = refitted(opt_fuse.Program(module))
    assert remarks(fitted, "stale-plan") and remarks(fitted, "gave-way")
    assert torch.equal(fitted.run(*tensors), -program.run(*tensors))


def packed(data):
    return base64.b32encode(zlib.compress(data.encode())).decode()


def unpacked(data):
    return zlib.decompress(base64.b32decode(data)).decode()


def with_data(text, change):
    return re.sub(r'data = "(.*?)"', lambda found: f'data = "{change(found[1])}"', text)


DAMAGE = {
    "empty": lambda data: "",
    "cut": lambda data: data[:-16],
    "one letter": lambda data: data[:99] + "AB"[data[99] == "A"] + data[100:],
    "not base 32": lambda data: "é?",
    "not a list": lambda data: packed("{}"),
    "not strings": lambda data: packed("[1]"),
    "deep": lambda data: packed("[" * 2000),
    "huge": lambda data: packed(json.dumps([" " * 10**7])),
    "another group": lambda data: packed(unpacked(data).replace("arith.mulf", "arith.subf")),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_plan_is_refused(emitted, damage):
    again = opt_fuse.parse(with_data(emitted, damage)).optimize("never").optimize("always")
    assert len(remarks(again, "stale-plan")) == 2
    assert torch.equal(again.run(X), (X * 3 + 1) * 5 + 1)


def test_a_missing_plan_is_refused(emitted):
    again = opt_fuse.parse(re.sub(r'"fuse.plan"\(.*', "", emitted)).optimize("always")
    assert "its plan is missing" in remarks(again, "stale-plan")[0]
    assert torch.equal(again.run(X), (X * 3 + 1) * 5 + 1)


@pytest.mark.parametrize("text", ["not MLIR", "module {}", "func.func @main() { return }"])
def test_a_plan_that_holds_no_group_is_refused_though_its_digests_fit(text):
    program = opt_fuse.capture(scaled, X, target="h100")
    with mock.patch("opt_fuse.passes.emit_kernels.group_text", return_value=text):
        program = optimized(program, "never", retile=True)
    assert remarks(program.optimize("always"), "stale-plan")


def test_a_plan_may_name_only_legalize_passes():
    def change(data):
        return packed(unpacked(data).replace("legalize-round-even{inline-asm=true}", "cse"))

    fitted = refitted(opt_fuse.parse(with_data(str(fused_layer()), change)))
    assert "'cse', which is no legalize pass" in remarks(fitted, "stale-plan")[0]


def test_a_malformed_plan_op_is_a_located_error(emitted):
    with pytest.raises(opt_fuse.InvalidProgram, match="'fuse.plan' has the strings") as error:
        opt_fuse.parse(emitted.replace("data =", "other ="))
    assert '"fuse.plan"' in emitted.splitlines()[error.value.where.line - 1]
