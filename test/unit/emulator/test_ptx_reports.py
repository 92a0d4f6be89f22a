"""What the PTX emulator refuses: faults in handwritten code, and faults planted in Triton's."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

import opt_fuse
from compiled import editing_assembly
from opt_fuse.runtime.emulator import (
    Deadlock,
    MisalignedAccess,
    MissingWait,
    Race,
    Settings,
    StrayAccess,
    StrayLoad,
    Trap,
    UnknownInstruction,
)
from ptx_snippets import run
from stock_kernels import matmul, operands, product

MINE = "shl.b32 %r1, tid, 2; xor.b32 %r2, %r1, 128;"
"""Each thread's word of shared memory, and that of the same lane in the other warp."""
WRITE, READ = "st.shared.b32 [%r1], tid;", "ld.shared.b32 %r0, [%r2];"
ADD = "red.shared.add.u32 [%r1], 1; red.shared.add.u32 [%r2], 2;"
COPY = "cp.async.ca.shared.global [%r1], [in], 4; cp.async.commit_group;"
WAIT = "W: mbarrier.try_wait.parity.shared.b64 %p2, [smem+512], 0; @!%p2 bra W;"
INIT = "setp.lt.u32 %p1, tid, 32; mbarrier.init.shared.b64 [smem+512], 32; bar.sync 0;"


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("ld.global.b32 %r0, [in+16];", StrayLoad, "at byte 16 of the nearest, which has 16"),
        ("st.global.b32 [in+-4], 1;", StrayAccess, "a store of 4 bytes"),
        ("ld.global.v2.b32 {%r0, %r1}, [in+4];", MisalignedAccess, "multiple of 8"),
        ("ld.shared.b32 %r0, [smem+1024];", StrayAccess, "outside the 1024"),
        ("ld.shared.b32 %r0, [smem+2];", MisalignedAccess, "shared address 2"),
        ("st.global.b32 [in], tid;", Race, "different values"),
        ("st.shared.b32 [smem], tid;", Race, "different values"),
        (WRITE + READ, Race, "reads shared memory that another warp wrote"),
        (READ + WRITE, Race, "writes shared memory that another warp read"),
        (WRITE + "st.shared.b32 [%r2], tid;", Race, "writes shared memory that another warp wrote"),
        (
            WRITE + "shr.u32 %r3, tid, 5; setp.eq.u32 %p1, %r3, 0; @%p1 bar.sync 1, 32;" + READ,
            Race,
            "reads",
        ),
        (ADD + READ, Race, "another warp updated"),
        (ADD + WRITE, Race, "another warp updated"),
        (READ + "red.shared.add.u32 [%r1], 1;", Race, "another warp read"),
        (
            "setp.eq.u32 %p1, tid, 0; @%p1 mbarrier.init.shared.b64 [smem+512], 64;"
            " mbarrier.arrive.shared.b64 _, [smem+512];",
            Race,
            "another warp wrote",
        ),
        (COPY + "bar.sync 0;" + READ, MissingWait, "before the wait for a copy"),
        (COPY + "cp.async.wait_group 1; bar.sync 0;" + READ, MissingWait, "before the wait"),
        (COPY + "bar.sync 0; cp.async.wait_group 0;" + READ, Race, "reads"),
        ("setp.lt.u32 %p1, tid, 32; @%p1 bar.sync 1, 64;", Deadlock, "only some"),
        (INIT + WAIT, Deadlock, "a loop waits"),
        ("L: ld.global.b32 %r0, [in]; setp.ne.u32 %p1, %r0, 0; @%p1 bra L;", Deadlock, "a loop"),
        ("L: bra L;", Deadlock, "a loop waits"),
        ("and.b32 %r0, tid, 1|6;", UnknownInstruction, r"operand 1\|6 is not"),
        ("and.b32 %r0, tid, (1 & 3) | 6;", UnknownInstruction, r"operand \(1 & 3\) \| 6 is not"),
        ("ld.global.b32 %r0, [in+4+4];", UnknownInstruction, r"operand in\+4\+4 is not"),
        (".reg .v2 .b32 pair;", UnknownInstruction, "pair' is not"),
        (".reg .b128 wide;", UnknownInstruction, "wide' is not"),
        ("trap;", Trap, "traps"),
        (
            "tcgen05.fence::after_thread_sync;",
            UnknownInstruction,
            "tcgen05.fence::after_thread_sync is",
        ),
        ("add.rs.f32 %r0, %r1, %r1;", UnknownInstruction, "add.rs.f32 is not"),
        ("mov.u32 %r0, %clock;", UnknownInstruction, "%clock is not"),
    ],
)
def test_a_fault(text, error, message):
    with pytest.raises(error, match=message):
        run(MINE + text, np.int32([7, 0, 0, 0]), threads=64)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (WRITE + "bar.sync 0;" + READ, lambda t: t ^ 32),
        (f"{WRITE} bar.sync 0; {ADD} bar.sync 0; {READ}", lambda t: (t ^ 32) + 3),
        (COPY + "cp.async.wait_group 0; bar.sync 0;" + READ, lambda t: 7),
        ("st.shared.b32 [%r1], 3; st.shared.b32 [%r2], 3; ld.shared.b32 %r0, [%r1];", lambda t: 3),
        (
            f"{INIT} @%p1 bra L; {WRITE} mbarrier.arrive.shared.b64 _, [smem+512];"
            f" mov.b32 %r0, 0; bra E; L: {WAIT} {READ} E:",
            lambda t: t ^ 32 if t < 32 else 0,
        ),
        ("mov.b32 %r0, 1; bra E; tcgen05.fence::after_thread_sync; E:", lambda t: 1),
    ],
)
def test_code_that_is_in_order(text, expected):
    assert run(MINE + text, np.int32([7]), threads=64) == [expected(t) for t in range(64)]


def test_a_program_waits_for_a_later_one_with_plain_loads():
    text = """sub.u32 %r1, 2, cta;
        L: ld.global.cg.b32 %r0, [in]; setp.ne.u32 %p1, %r0, %r1; @%p1 bra L;
        add.u32 %r0, %r0, 1; st.global.b32 [in], %r0;"""
    assert run(text, np.int32([0]), programs=3)[::32] == [3, 2, 1]


@pytest.mark.parametrize("step", [4, 0])
def test_a_long_loop_waits_only_if_it_polls_the_same_place(monkeypatch, step):
    monkeypatch.setattr("opt_fuse.runtime.emulator.ptx.scheduler._PATIENCE", 20)
    text = f"""mov.u32 %r0, 0;
        L: ld.volatile.global.b32 %r1, [in]; add.u64 in, in, {step}; add.u32 %r0, %r0, 1;
        setp.eq.u32 %p1, %r1, 0; @%p1 bra L;"""
    given = np.int32([0] * 99 + [1])
    if step:
        assert run(text, given)[0] == 100
    else:
        with pytest.raises(Deadlock):
            run(text, given)


def test_a_stray_load_may_be_allowed_but_not_a_stray_store():
    lenient, given = Settings(stray_loads=True), np.int32([7])
    assert (
        run("ld.global.b64 %d0, [in];", given, settings=lenient, result="%d0")[0]
        == 0xA5A5A5A500000007
    )
    with pytest.raises(StrayAccess):
        run("st.global.b64 [in], 0;", given, settings=lenient)


def dropping(pattern):
    return lambda ptx: re.sub(rf"(@!?%p\d+ )?{pattern}[^;]*;", "", ptx)


@pytest.mark.parametrize(
    ("target", "style", "pattern", "error"),
    [
        ("h100", "pointers", r"bar\.sync", Race),
        ("l40s", "pointers", r"bar\.sync", Race),
        ("h100", "pointers", r"cp\.async\.wait_group", MissingWait),
        ("l40s", "pointers", r"cp\.async\.wait_group", MissingWait),
        ("h100", "pointers", r"wgmma\.wait_group", MissingWait),
        ("h100", "pointers", r"wgmma\.wait_group\.sync\.aligned 0", MissingWait),
        ("h100", "host descriptors", r"mbarrier\.try_wait[^;]*;\s*@!complete", MissingWait),
        ("h100", "host descriptors", r"cp\.async\.bulk\.wait_group", MissingWait),
        ("h100", "host descriptors", r"mbarrier\.arrive", Deadlock),
    ],
)
def test_a_dropped_barrier_or_wait(target, style, pattern, error):
    with (
        editing_assembly(dropping(pattern)),
        opt_fuse.evaluate_launches(target, executor="emulator"),
        pytest.raises(error, match=r"stock_kernels\.py:\d+"),
    ):
        matmul(*operands(torch.float16), style)


def test_a_changed_instruction():
    a, b = operands(torch.int8)
    with opt_fuse.evaluate_launches("h100", executor="emulator"):
        assert torch.equal(matmul(a, b).double(), product(a, b))
        with editing_assembly(lambda ptx: ptx.replace(".s32.s8.s8", ".s32.u8.s8")):
            assert torch.equal(matmul(a, b).double(), product(a.view(torch.uint8), b))


@triton.jit
def increment(x, y, n, WAITS: tl.constexpr):
    if WAITS:
        gdc_wait()
    i = tl.arange(0, 128)
    tl.store(y + i, tl.load(x + i) + 1)
    tl.store(y + n + i, i)


def test_a_dependent_launch_must_wait_before_it_reads():
    x, y, z = torch.zeros(3, 256, dtype=torch.int32)
    with opt_fuse.evaluate_launches("h100", executor="emulator"):
        increment[(1,)](x, y, 128, False)
        with pytest.raises(MissingWait, match=r"griddepcontrol\.wait"):
            increment[(1,)](y, z, 128, False, launch_pdl=True)
        increment[(1,)](y, z, 128, True, launch_pdl=True)
        increment[(1,)](x, y, 128, False, launch_pdl=True)
    assert z[:128].tolist() == [2] * 128


def test_an_error_leaves_memory_as_it_was():
    x = torch.zeros(256, dtype=torch.int32)
    with opt_fuse.evaluate_launches("h100", executor="emulator"), pytest.raises(StrayAccess):
        increment[(1,)](x, x, 144, False)
    assert not x.any()
