"""What the evaluator reports, and what it lets pass."""

import numpy as np
import pytest
import triton
import triton.language as tl

from lone_kernels import evaluate_kernel, evaluate_module, module_of, pointer_to
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.runtime import evaluator
from opt_fuse.runtime.evaluator import Descriptor, Memory, Pointer, launch


def numbers(count, dtype=np.int32):
    return np.arange(count).astype(dtype)


@pytest.fixture(params=[launch.LANES_PER_BATCH, 1], ids=["together", "one by one"])
def any_batch_size(request, monkeypatch):
    monkeypatch.setattr(launch, "LANES_PER_BATCH", request.param)


@triton.jit
def unmasked_load(x, out, USE: tl.constexpr):
    lanes = tl.arange(0, 8)
    values = tl.load(x + lanes)
    if USE == "masked store":
        tl.store(out + lanes, values, lanes < 5)
    if USE == "select":
        tl.store(out, tl.sum(tl.where(lanes < 5, values, 0)))
    if USE == "and":
        tl.store(out + lanes, values, (values >= 0) & (lanes < 5))
    if USE == "stored value":
        tl.store(out + lanes, values)
    if USE == "sum":
        tl.store(out, tl.sum(values))
    if USE == "address":
        tl.store(out + values, 1)
    if USE == "branch":  # noqa: SIM102
        if tl.max(values) > 0:
            tl.store(out, 1)


@pytest.mark.parametrize("use", ["masked store", "select", "and"])
def test_poison_that_reaches_nothing_is_fine(use):
    out = np.zeros(8, np.int32)
    evaluate_kernel(unmasked_load, [1], numbers(5), out, USE=use)
    assert out.sum() == 10


@pytest.mark.parametrize("use", ["stored value", "sum", "address", "branch"])
def test_poison_that_is_used_names_both_lines(use):
    role = "stored value" if use == "sum" else use
    with pytest.raises(evaluator.PoisonError, match=f"{role} depends on a load out of bounds") as e:
        evaluate_kernel(unmasked_load, [1], numbers(5), numbers(8), USE=use)
    load_line = unmasked_load.fn.__code__.co_firstlineno + 3
    assert f"test_evaluator_checks.py:{load_line}:" in e.value.message
    assert e.value.where.file == __file__
    assert e.value.where.line > load_line


@triton.jit
def copy(x, out, count):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, tl.load(x + lanes, lanes < count), lanes < count)


def test_unwritten_memory_is_poison_until_a_launch_writes_it():
    module, out = module_of(copy, ["*i32", "*i32", "i32"]), np.zeros(8, np.int32)
    scratch = pointer_to(np.zeros(8, np.int32), written=False)
    evaluate_module(module, [1], numbers(8), scratch, 5)
    evaluate_module(module, [1], scratch, out, 5)
    assert out.tolist() == [0, 1, 2, 3, 4, 0, 0, 0]
    with pytest.raises(evaluator.PoisonError, match="unwritten memory"):
        evaluate_module(module, [1], scratch, out, 6)


def test_elements_need_not_be_aligned_to_the_start_of_their_storage():
    source, out = np.arange(40, dtype=np.uint8), np.zeros(40, np.uint8)
    pointers = Pointer(Memory(source), 3), Pointer(Memory(out), 6)
    evaluate_module(module_of(copy, ["*i32", "*i32", "i32"]), [1], *pointers, 8)
    assert out.tolist() == [0] * 6 + list(range(3, 35)) + [0] * 2


def test_a_store_out_of_bounds_changes_nothing():
    out = np.zeros(5, np.int32)
    with pytest.raises(evaluator.OutOfBounds, match="byte 20 of a buffer of 20 bytes"):
        evaluate_kernel(copy, [1], numbers(8), out, 6)
    assert not out.any()


@triton.jit
def undefined_integers(x, out, count, SHIFT: tl.constexpr):
    lanes = tl.arange(0, 8)
    values = tl.load(x + lanes, lanes < 5, other=32 if SHIFT else 0)
    tl.store(out + lanes, 60 >> values if SHIFT else 60 // values, lanes < count)


@pytest.mark.parametrize(("shift", "cause"), [(False, "division by zero"), (True, "shift")])
def test_padded_lanes_may_divide_by_zero_and_shift_too_far(shift, cause):
    x, out = numbers(5) + 1, np.zeros(8, np.int32)
    evaluate_kernel(undefined_integers, [1], x, out, 5, SHIFT=shift)
    assert out[:5].tolist() == (60 >> x if shift else 60 // x).tolist()
    with pytest.raises(evaluator.PoisonError, match=cause):
        evaluate_kernel(undefined_integers, [1], x, out, 6, SHIFT=shift)


@triton.jit
def one_sided_mask(a, b, out):
    rows, depth = tl.arange(0, 16), tl.arange(0, 32)
    left = tl.load(a + rows[:, None] * 20 + depth[None, :], depth[None, :] < 20, other=0)
    right = tl.load(b + depth[:, None] * 16 + rows[None, :])
    tl.store(out + rows[:, None] * 16 + rows[None, :], tl.dot(left, right))


def test_zero_cancels_an_undefined_integer_in_a_dot_but_not_a_float():
    out = np.zeros(256, np.int32)
    evaluate_kernel(one_sided_mask, [1], *np.ones((2, 320), np.int8), out)
    assert (out == 20).all()
    with pytest.raises(evaluator.PoisonError):
        evaluate_kernel(one_sided_mask, [1], *np.ones((2, 320), np.float16), out.view(np.float32))


@triton.jit
def sharing(x, HOW: tl.constexpr):
    program = tl.program_id(0)
    if HOW == "different stores":
        tl.store(x, program + 10)
    if HOW == "reads the next":
        tl.store(x + program, tl.load(x + program + 1))
    if HOW == "reads the previous":
        tl.store(x + program + 1, tl.load(x + program))
    if HOW == "all increment":
        tl.store(x, tl.load(x) + 1)
    if HOW == "clears, then adds":
        if program == 0:
            tl.store(x, 0)
        tl.atomic_add(x, 1)
    if HOW == "reads a sum in progress":
        tl.atomic_add(x + 7, 1, sem="relaxed")
        tl.store(x + program, tl.load(x + 7))
    if HOW == "bytes of another's word":
        tl.store(x + program, 9)
        tl.store(x.to(tl.pointer_type(tl.int8)) + 1, 5, program == 3)
    if HOW == "equal stores":
        tl.store(x + 7, 3)
        tl.store(x + program, tl.load(x + 7))
    if HOW == "padding reads the next":
        lanes = tl.arange(0, 2)
        tl.store(x + program + lanes, tl.load(x + program + lanes) * 0x1001 + 3, lanes == 0)


@pytest.mark.parametrize(
    "how",
    [
        *("different stores", "reads the next", "reads the previous", "all increment"),
        *("clears, then adds", "reads a sum in progress", "bytes of another's word"),
    ],
)
def test_a_race_is_reported_and_undone(how, any_batch_size):
    x = numbers(8)
    with pytest.raises(evaluator.RaceError) as error:
        evaluate_kernel(sharing, [4], x, HOW=how)
    assert error.value.where.file == __file__
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize(
    ("how", "expected"),
    [("equal stores", [3, 3, 3, 3]), ("padding reads the next", [3, 0x1004, 0x2005, 0x3006])],
)
def test_sharing_that_no_order_can_change_is_no_race(how, expected, any_batch_size):
    x = numbers(8)
    evaluate_kernel(sharing, [4], x, HOW=how)
    assert x[:4].tolist() == expected


@triton.jit
def locked(lock, total, COUNTS: tl.constexpr):
    tries = 0
    while tl.atomic_cas(lock, 0, 1) == 1:
        if COUNTS:
            tries += 1
    tl.store(total, tl.load(total) + tries)
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("counts", [False, True])
def test_a_spin_loop_is_refused(counts, monkeypatch):
    monkeypatch.setattr(evaluator.control_flow, "MOST_IDLE_TRIPS", 50)
    with pytest.raises(evaluator.SpinLoop):
        evaluate_kernel(locked, [2], numbers(1), numbers(1), COUNTS=counts)


@triton.jit
def work_queue(counter, out):
    item = tl.atomic_add(counter, 1)
    while item < 10:
        tl.store(out + item, item * item)
        item = tl.atomic_add(counter, 1)


def test_a_work_queue_is_no_spin_loop(any_batch_size):
    out = np.zeros(10, np.int32)
    evaluate_kernel(work_queue, [3], numbers(1), out)
    assert out.tolist() == [item * item for item in range(10)]


@triton.jit
def count_from_the_end(out):
    trips, end = 0, tl.full((), 2**63 - 2, tl.int64)
    for _ in range(end - 2 * tl.program_id(0), end, 2):
        trips += 1
    tl.store(out + tl.program_id(0), trips)


def test_a_program_that_has_left_a_loop_stays_out_of_it():
    out = np.zeros(2, np.int32)
    evaluate_kernel(count_from_the_end, [2], out)
    assert out.tolist() == [0, 1]


@triton.jit
def short_pack(x):
    value = tl.load(x)
    tl.store(x, tl.inline_asm_elementwise("not.b32 $0, $1;", "=r,r", [value], tl.int8, True, 4))


def test_packed_inline_assembly_takes_a_scalar():
    x = np.array([5], np.int8)
    evaluate_kernel(short_pack, [1], x)
    assert x.tolist() == [~5]


@triton.jit
def asserts(x):
    if tl.program_id(0) > 0:
        tl.device_assert(tl.load(x + tl.program_id(0)) != 0, "a zero")


def test_an_assertion_holds_only_for_the_programs_that_reach_it():
    module = module_of(asserts, ["*i32"], debug=True)
    evaluate_module(module, [3], numbers(3))
    with pytest.raises(evaluator.AssertionFailed, match="a zero"):
        evaluate_module(module, [3], numbers(3) % 2)


@triton.jit
def from_table(table, out):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.int32))
    tl.store(out + tl.program_id(0), tl.load(source + 2))


def test_addresses_in_memory_reach_only_the_buffers_that_are_named():
    arrays, out = [numbers(4), numbers(4) * 10], numbers(2)
    table = np.array([array.ctypes.data for array in arrays], np.int64)
    module = module_of(from_table, ["*i64", "*i32"])
    evaluate_module(module, [2], table, out, reachable=[pointer_to(x).memory for x in arrays])
    assert out.tolist() == [2, 20]
    with pytest.raises(evaluator.PoisonError, match="out of bounds"):
        evaluate_module(module, [2], table, out)


@pytest.mark.parametrize(("padding", "outside"), [("zero", 0), ("nan", np.nan)])
def test_host_descriptors_pad_add_gather_and_scatter(padding, outside):
    @triton.jit
    def add_blocks(source, total):
        total.atomic_add([0, 0], source.load([tl.program_id(0) * 8, 0]))

    @triton.jit
    def reverse_rows(source, rows):
        rows.scatter(source.gather(7 - tl.arange(0, 8), 0), tl.arange(0, 8), 0)

    x, total, rows = numbers(128, np.float32).reshape(16, 8), *np.zeros((2, 8, 8), np.float32)
    source = Descriptor(pointer_to(x), [16, 6], [8, 1], padding)
    for kernel, block, out in [(add_blocks, "8,8", total), (reverse_rows, "1,8", rows)]:
        module = module_of(kernel, [f"tensordesc<fp32[{block}]>"] * 2, "b200")
        evaluate_module(module, [2], source, Descriptor(pointer_to(out), [8, 8], [8, 1]))
    padded = np.where(np.arange(8) < 6, x, outside)
    np.testing.assert_array_equal(total, padded[:8] + padded[8:])
    np.testing.assert_array_equal(rows, padded[7::-1])


def test_the_memory_limit_is_an_error_that_states_it():
    module = module_of(copy, ["*i32", "*i32", "i32"])
    out = np.zeros(1 << 20, np.int32)
    with pytest.raises(evaluator.MemoryLimit, match="limit is 1 MiB"):
        evaluate_module(module, [1], numbers(8), out, 8, memory_limit=1 << 20)
    evaluate_module(module, [1], numbers(8), out, 8, memory_limit=1 << 20, check_races=False)
    assert out.sum() == 28


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([1], "takes 3 arguments, not 1"), ([None, None, Pointer(None)], "takes i32 as argument 2")],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(evaluator.EvaluationError, match=message):
        evaluate_module(module_of(copy, ["*i32", "*i32", "i32"]), [1], *arguments)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (
            'tt.extern_elementwise %x {libname = "", libpath = "", pure = true, symbol = "mine"}'
            " : (f32) -> f32",
            "library function 'mine'",
        ),
        (
            'tt.elementwise_inline_asm "mov.b32 $0, $1; shfl.sync.up.b32 $0, $0, 1, 0, -1;"'
            ' {constraints = "=r,r", packed_element = 1 : i32, pure = true} %x : f32 -> f32',
            "instruction 'shfl.sync.up.b32",
        ),
        (
            'tt.elementwise_inline_asm "mov.u32 $0, %laneid;"'
            ' {constraints = "=r,r", packed_element = 1 : i32, pure = true} %x : f32 -> f32',
            "cannot run 'mov.u32",
        ),
    ],
)
def test_what_is_unknown_is_refused_at_its_line(op, message):
    text = f"tt.func public @k(%x: f32) {{\n  %y = {op}\n  tt.return\n}}"
    with pytest.raises(evaluator.Unsupported, match=f"k.ttir:2:.*{message}"):
        evaluate_module(parse_module(text, "k.ttir", trusted=True), [1], 1.0)
