// RUN: opt-fuse --cse %s | filecheck %s
// CHECK-COUNT-1: arith.addi
// CHECK-NOT: arith.addi
tt.func public @twice(%p: !tt.ptr<i32>, %n: i32) {
  %a = arith.addi %n, %n : i32
  %b = arith.addi %n, %n : i32
  %c = arith.muli %a, %b : i32
  tt.store %p, %c : !tt.ptr<i32>
  tt.return
}
