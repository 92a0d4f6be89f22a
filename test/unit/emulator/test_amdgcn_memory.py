"""Memory, waits and the flow of control, on a few lines of assembly."""

import numpy as np
import pytest

from amdgcn_code import execute
from opt_fuse.runtime.emulator import (
    Deadlock,
    MisalignedAccess,
    MissingWait,
    Race,
    StrayAccess,
    UnknownInstruction,
    read_kernel,
)

WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0)"
LANES = np.arange(64, dtype=np.uint32)


def buffer_of(size):
    return f"s_mov_b64 s[4:5], s[0:1];; s_mov_b32 s6, {size};; s_mov_b32 s7, 0x27000"


def test_a_buffer_checks_the_range_of_each_word():
    memory = np.arange(1, 11, dtype=np.uint32)
    code = f"""
        {buffer_of(24)}
        buffer_load_dwordx4 v[4:7], v1, s[4:7], 0 offen offset:4
        buffer_store_dwordx2 v[2:3], v1, s[4:7], 0 offen offset:8
        {WAIT}
    """
    offsets = np.full(64, 0x80000000, np.uint32)
    offsets[:2] = 0, 12
    registers = execute(code, {1: offsets, 2: np.uint64([77 << 32 | 66])}, memory=memory)
    assert registers[4:8, :3].T.tolist() == [[2, 3, 4, 5], [5, 6, 0, 0], [0, 0, 0, 0]]
    assert memory.tolist() == [1, 2, 66, 77, 5, 66, 7, 8, 9, 10]


def test_loads_of_less_than_a_word():
    code = f"""
        v_mov_b32 v1, 0
        global_load_sbyte v2, v1, s[0:1] offset:1
        global_load_ushort v3, v1, s[0:1] offset:1
        global_load_sbyte_d16_hi v4, v1, s[0:1] offset:2
        scratch_store_short_d16_hi off, v5, off offset:6
        scratch_load_dword v5, off, off offset:4
        {WAIT}
    """
    registers = execute(code, {5: LANES << 16}, memory=np.uint8([1, 0x82, 0x83, 4]))
    assert registers[2:6, 9].tolist() == [0xFFFFFF82, 0x8382, 0xFF830000, 0x0009A5A5]


def test_a_scalar_load_may_be_wider_than_its_value():
    code = "s_load_dword s4, s[0:1], {};; s_waitcnt lgkmcnt(0);; v_mov_b32 v1, s4"
    assert execute(code.format(4), memory=np.uint16([1, 2, 3]))[1, 0] == 0xA5A50003
    with pytest.raises(StrayAccess):
        execute(code.format(4), memory=np.uint16([1, 2]))


def test_shared_memory_with_two_addresses_or_none_aligned():
    code = f"""
        v_lshlrev_b32 v1, 2, v0
        v_not_b32 v2, v0
        ds_write2st64_b32 v1, v0, v2 offset0:1 offset1:2
        ds_read2_b32 v[2:3], v1 offset0:64 offset1:129
        ds_read_b64 v[4:5], v1 offset:258
        {WAIT}
    """
    assert execute(code)[2:6, 7].tolist() == [7, 2**32 - 9, 8 << 16, 9 << 16]


def test_atomic_operations_take_turns():
    memory = np.uint32([0, 0, 5])
    code = f"""
        v_mov_b32 v1, 0
        global_atomic_add v2, v1, v0, s[0:1] sc0
        v_add_u32 v4, 1, v0
        v_mov_b32 v5, v0
        global_atomic_cmpswap v1, v[4:5], s[0:1] offset:8
        ds_write_b32 v1, v1
        ds_cmpst_rtn_b32 v3, v1, v5, v4
        {WAIT}
    """
    registers = execute(code, memory=memory)
    assert registers[2].tolist() == [sum(range(lane)) for lane in range(64)]
    assert (registers[3] == LANES).all()
    assert memory.tolist() == [sum(range(64)), 0, 64]


LOAD = "global_load_dword v{}, v1, s[0:1]"
READ = "ds_read_b32 v{}, v1"
SCALAR = "s_load_dword s{}, s[0:1], 0x0"


@pytest.mark.parametrize(
    ("lines", "missing"),
    [
        ([LOAD.format(2), LOAD.format(3), "s_waitcnt vmcnt(1)", "v_mov_b32 v4, v2"], None),
        ([LOAD.format(2), LOAD.format(3), "s_waitcnt vmcnt(1)", "v_mov_b32 v4, v3"], "v3.*vmcnt"),
        ([LOAD.format(2), "s_waitcnt lgkmcnt(0)", "v_mov_b32 v2, 0"], "v2.*vmcnt"),
        ([LOAD.format(2), LOAD.format(2)], None),
        ([LOAD.format(2), READ.format(2)], "v2.*vmcnt"),
        ([READ.format(2), READ.format(3), "s_waitcnt lgkmcnt(1)", "v_mov_b32 v4, v2"], None),
        ([READ.format(2), SCALAR.format(4), "s_waitcnt lgkmcnt(1)", "v_mov_b32 v4, v2"], "v2"),
        ([SCALAR.format(4), SCALAR.format(5), "s_waitcnt lgkmcnt(1)", "s_mov_b32 s6, s4"], "s4"),
        ([SCALAR.format(4), "s_waitcnt 0", "s_mov_b32 s6, s4"], None),
        # A full counter waits by itself.
        ([LOAD.format(2), *[LOAD.format(3)] * 62, "v_mov_b32 v4, v2"], "v2.*vmcnt"),
        ([LOAD.format(2), *[LOAD.format(3)] * 63, "v_mov_b32 v4, v2"], None),
        ([READ.format(2), *[READ.format(3)] * 14, "v_mov_b32 v4, v2"], "v2.*lgkmcnt"),
        ([READ.format(2), *[READ.format(3)] * 15, "v_mov_b32 v4, v2"], None),
        # The second program's wave skips the wait.
        (
            [
                LOAD.format(2),
                "s_cmp_eq_u32 s2, 1",
                "s_cbranch_scc1 on",
                WAIT,
                "on: v_not_b32 v3, v2",
            ],
            "v2",
        ),
    ],
)
def test_a_load_needs_its_wait(lines, missing):
    code = ";;".join(["v_mov_b32 v1, 0", *lines, WAIT])
    if missing:
        with pytest.raises(MissingWait, match=f"uses {missing}"):
            execute(code, programs=2)
    else:
        execute(code, programs=2)


def test_waves_and_lanes_loop_for_as_long_as_each_needs():
    code = """
        v_mov_b32 v2, 0
        s_mov_b32 s4, 0
    again:
        v_cmp_lt_u32 vcc, s4, v1
        s_and_b64 exec, exec, vcc
        s_cbranch_execz done
        v_add_u32 v2, s4, v2
        s_add_u32 s4, s4, 1
        s_branch again
    done:
        s_mov_b64 exec, -1
        v_mov_b32 v3, s4
    """
    trips = np.arange(384, dtype=np.uint32) * 7 % 384 // 3
    trips[64:128] = 0
    registers = execute(code, {1: trips}, programs=3, waves=2)
    assert (registers[2] == trips * (trips - 1) // 2).all()
    assert (registers[3, ::64] == trips.reshape(-1, 64).max(axis=1)).all()


def test_a_barrier_does_not_wait_for_a_wave_that_ended():
    code = f"""
        v_readfirstlane_b32 s4, v0
        s_cmpk_lt_u32 s4, 0x80
        s_cbranch_scc1 stay
        s_endpgm
    stay:
        v_lshlrev_b32 v1, 2, v0
        ds_write_b32 v1, v0
        v_xor_b32 v1, 0x100, v1
        s_barrier
        ds_read_b32 v2, v1
        {WAIT}
    """
    assert (execute(code, waves=3)[2, :128] == np.arange(128) ^ 64).all()
    with pytest.raises(Race):
        execute(code.replace("s_barrier", ""), waves=3)


@pytest.mark.parametrize("policy", ["sc1", ""])
def test_a_program_waits_for_a_later_one(policy):
    code = f"""
        v_mov_b32 v1, 0
        s_sub_u32 s4, 3, s2
    again:
        global_load_dword v2, v1, s[0:1] {policy}
        {WAIT}
        v_cmp_ne_u32 vcc, s4, v2
        s_cbranch_vccnz again
        v_add_u32 v2, 1, v2
        global_store_dword v1, v2, s[0:1]
    """
    memory = np.zeros(1, np.uint32)
    assert execute(code, programs=4, memory=memory)[2, ::64].tolist() == [4, 3, 2, 1]
    memory[0] = 0
    with pytest.raises(Deadlock, match="3 waves"):
        execute(code, programs=3, memory=memory)


def test_a_wait_that_counts_its_tries_ends_too(monkeypatch):
    monkeypatch.setattr("opt_fuse.runtime.emulator.amdgcn.scheduler._PATIENCE", 100)
    code = (
        f"again: s_add_u32 s4, s4, 1;; s_load_dword s5, s[0:1], 0x0 glc;; {WAIT};; s_branch again"
    )
    with pytest.raises(Deadlock):
        execute(code)


def test_a_long_loop_that_passes_the_cache_by_is_no_wait(monkeypatch):
    monkeypatch.setattr("opt_fuse.runtime.emulator.amdgcn.scheduler._PATIENCE", 20)
    code = f"""
        v_mov_b32 v1, -4
    again:
        v_add_u32 v1, 4, v1
        global_load_dword v2, v1, s[0:1] sc0 nt
        {WAIT}
        v_cmp_eq_u32 vcc, 0, v2
        s_cbranch_vccnz again
    """
    assert execute(code, memory=np.uint32([0] * 99 + [7]))[2, 0] == 7


def test_a_jump_too_long_for_a_branch():
    code = """
        v_mov_b32 v1, 1
        s_getpc_b64 s[4:5]
    .Lpost_getpc0:
        s_add_u32 s4, s4, (.LBB0_2-.Lpost_getpc0)&4294967295
        s_addc_u32 s5, s5, (.LBB0_2-.Lpost_getpc0)>>32
        s_setpc_b64 s[4:5]
        v_mov_b32 v1, 2
    .LBB0_2:
    """
    assert execute(code)[1, 0] == 1


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("v_cubeid_f32 v1, v0, v0, v0", UnknownInstruction, "instruction v_cubeid_f32"),
        ("v_and_b32 v1, v0, v0 clamp", UnknownInstruction, "modifier clamp"),
        ("v_mov_b32_dpp v1, v0 row_xmask:1", UnknownInstruction, "modifier row_xmask"),
        ("v_mov_b32 v1, src_shared_base", UnknownInstruction, "operand src_shared_base"),
        ("v_add_u32 v1, -v0, v0", UnknownInstruction, "neg or abs"),
        ("v_pk_add_f16 v1, |v0|, v0", UnknownInstruction, "packed operand"),
        ("v_add_i16 v1, v0, v0 op_sel:[0,0,0,1]", UnknownInstruction, "op_sel"),
        ("v_add_u32 v1, v0", UnknownInstruction, "3 operands"),
        ("v_add_f64 v[2:3], v0, v0", UnknownInstruction, "64 bits"),
        ("s_mov_b32 v1, 0", UnknownInstruction, "scalar registers"),
        ("s_getreg_b32 s4, hwreg(HW_REG_HW_ID)", UnknownInstruction, "HW_REG_HW_ID"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 28, 1), 1", UnknownInstruction, "0x10000000"),
        (".long 0xbf800000", UnknownInstruction, "instruction .long"),
        ("ds_read_b32 v1, v0 offset:1000", StrayAccess, "shared memory"),
        ("scratch_load_dword v1, off, off offset:16", StrayAccess, "scratch"),
        ("global_store_byte v0, v0, s[0:1]", StrayAccess, "byte 8 of the nearest"),
        ("s_setpc_b64 s[0:1]", StrayAccess, "no instruction"),
        ("v_mov_b32 v1, 2;; global_atomic_add v1, v0, s[0:1]", MisalignedAccess, "multiple of 4"),
    ],
)
def test_what_has_no_meaning_is_an_error_once_it_is_reached(code, error, message):
    execute(f"s_branch past;; {code};; past:")
    with pytest.raises(error, match=f"snippet, at '.*': .*{message}"):
        execute(code)


def test_another_architecture_is_refused():
    with pytest.raises(UnknownInstruction, match="gfx950"):
        read_kernel('.amdgcn_target "amdgcn-amd-amdhsa--gfx950"')
