"""The table of op traits: what it covers, and that an op outside it is never taken as harmless."""

import pytest

import opt_fuse
from opt_fuse.dialects_ext.effects import kernel_effects
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.numerics.bounds import Bound
from opt_fuse.dialects_ext.numerics.formats import F32
from opt_fuse.dialects_ext.traits import TRAITS
from opt_fuse.passes.analysis.propagation import bounds_written
from opt_fuse.runtime import evaluator

PROGRAM = """
tt.func public @copy(%in: !tt.ptr<f32>, %out: !tt.ptr<f32>, %other: !tt.ptr<f32>) {{
  %x = tt.load %in : !tt.ptr<f32>
  {extra}
  tt.store %out, %x : !tt.ptr<f32>
  tt.return
}}
func.func @main(%a: memref<1xf32>, %b: memref<1xf32>, %c: memref<1xf32>) {{
  "fuse.launch"(%a, %b, %c) {{kernel = @copy, grid = array<i32: 1, 1, 1>}}
    : (memref<1xf32>, memref<1xf32>, memref<1xf32>) -> ()
  return
}}
"""
UNKNOWN = {
    "tt.extern_elementwise": '%y = tt.extern_elementwise %other, %x {libname = "", libpath = "", '
    'symbol = "put", pure = false} : (!tt.ptr<f32>, f32) -> f32',
    "vendor.exchange": '%y = "vendor.exchange"(%other, %x) : (!tt.ptr<f32>, f32) -> f32',
}


def test_every_op_that_the_evaluator_runs_has_a_row():
    assert set(evaluator.code._PREPARERS) - set(TRAITS) == {"tt.call", "ttg.local_barrier"}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_op_is_not_dropped_though_its_result_is_unused(name):
    def remarks(extra):
        program = opt_fuse.parse(PROGRAM.format(extra=extra))
        return "\n".join(map(str, program.optimize("always", "h100").remarks))

    assert f"it holds '{name}'" in remarks(UNKNOWN[name])
    assert "it holds" not in remarks("")


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_op_may_read_and_write_through_its_pointers(name):
    program = opt_fuse.parse(PROGRAM.format(extra=UNKNOWN[name]))
    kernel = kernels_of(program.module)["copy"]
    effects = kernel_effects(kernel)
    assert (effects.reads, effects.writes) == ({0, 2}, {1, 2})
    assert set(bounds_written(kernel, {0: Bound.of("sum", 8, F32)}, 1)) == {1, 2}


def test_an_address_that_bounds_a_loop_may_be_written():
    loop = """
      %first = tt.ptr_to_int %other : !tt.ptr<f32> -> i64
      %four = arith.constant 4 : i64
      %last = arith.addi %first, %four : i64
      scf.for %at = %first to %last step %four : i64 {
        %p = tt.int_to_ptr %at : i64 -> !tt.ptr<f32>
        tt.store %p, %x : !tt.ptr<f32>
      }
    """
    program = opt_fuse.parse(PROGRAM.format(extra=loop))
    assert kernel_effects(kernels_of(program.module)["copy"]).writes == {1, 2}
