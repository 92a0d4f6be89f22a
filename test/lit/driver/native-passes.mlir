// RUN: opt-fuse -pass-pipeline='builtin.module(tt.func(cse),legalize-round-even,canonicalize)' %s \
// RUN:   | filecheck %s
// MLIR's passes run before and after one of ours, on a kernel with no module around it.
// CHECK-COUNT-1: tt.load
// CHECK-NOT: math.roundeven
// CHECK-NOT: arith.muli
tt.func public @twice(%p: !tt.ptr<f32>, %n: i32) {
  %a = tt.load %p : !tt.ptr<f32>
  %rounded = math.roundeven %a : f32
  %one = arith.constant 1 : i32
  %offset = arith.muli %n, %one : i32
  %q = tt.addptr %p, %offset : !tt.ptr<f32>, i32
  tt.store %q, %rounded : !tt.ptr<f32>
  tt.return
}
