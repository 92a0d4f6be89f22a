// RUN: opt-fuse --raise-kernels --split-input-file --verify-diagnostics %s | filecheck %s
// A launch that cannot be raised stays as it was, with a remark at the op that is the cause.

// A loop whose bound is data.
// CHECK: "fuse.launch"
// CHECK-NOT: "fuse.group"
tt.func public @k(%x: !tt.ptr<i32>, %y: !tt.ptr<i32>) {
  %i = tt.get_program_id x : i32
  %to = tt.addptr %y, %i : !tt.ptr<i32>, i32
  // expected-remark @below {{depends on a load}}
  %where = tt.load %to : !tt.ptr<i32>
  %one = arith.constant 1 : i32
  %value = scf.for %k = %one to %where step %one iter_args(%sum = %one) -> i32 : i32 {
    %from = tt.addptr %x, %k : !tt.ptr<i32>, i32
    %term = tt.load %from : !tt.ptr<i32>
    %next = arith.addi %sum, %term : i32
    scf.yield %next : i32
  }
  tt.store %to, %value : !tt.ptr<i32>
  tt.return
}
func.func @main(%x: memref<4xi32>, %y: memref<4xi32>) {
  "fuse.launch"(%x, %y) {kernel = @k, grid = array<i32: 4, 1, 1>} : (memref<4xi32>, memref<4xi32>) -> ()
  return
}

// -----

// The grid is one program too long.
// CHECK: "fuse.launch"
// CHECK-NOT: "fuse.group"
tt.func public @k(%x: !tt.ptr<i32>, %y: !tt.ptr<i32>) {
  %i = tt.get_program_id x : i32
  %to = tt.addptr %y, %i : !tt.ptr<i32>, i32
  // expected-remark @below {{may leave its buffer of 4 elements}}
  tt.store %to, %i : !tt.ptr<i32>
  tt.return
}
func.func @main(%x: memref<4xi32>, %y: memref<4xi32>) {
  "fuse.launch"(%x, %y) {kernel = @k, grid = array<i32: 5, 1, 1>} : (memref<4xi32>, memref<4xi32>) -> ()
  return
}

// -----

// Every program stores its own number to one element.
// CHECK: "fuse.launch"
// CHECK-NOT: "fuse.group"
tt.func public @k(%x: !tt.ptr<i32>, %y: !tt.ptr<i32>) {
  %i = tt.get_program_id x : i32
  %to = tt.addptr %y, %i : !tt.ptr<i32>, i32
  // expected-remark @below {{may store different values to one element}}
  tt.store %y, %i : !tt.ptr<i32>
  tt.return
}
func.func @main(%x: memref<4xi32>, %y: memref<4xi32>) {
  "fuse.launch"(%x, %y) {kernel = @k, grid = array<i32: 4, 1, 1>} : (memref<4xi32>, memref<4xi32>) -> ()
  return
}

// -----

// Every program reads the element that the first one writes.
// CHECK: "fuse.launch"
// CHECK-NOT: "fuse.group"
tt.func public @k(%x: !tt.ptr<i32>, %y: !tt.ptr<i32>) {
  %i = tt.get_program_id x : i32
  %to = tt.addptr %y, %i : !tt.ptr<i32>, i32
  // expected-remark @below {{one program may touch an element that another writes}}
  %first = tt.load %y : !tt.ptr<i32>
  tt.store %to, %first : !tt.ptr<i32>
  tt.return
}
func.func @main(%x: memref<4xi32>, %y: memref<4xi32>) {
  "fuse.launch"(%x, %y) {kernel = @k, grid = array<i32: 4, 1, 1>} : (memref<4xi32>, memref<4xi32>) -> ()
  return
}

// -----

// A recurrence that is too long to unroll.
// CHECK: "fuse.launch"
// CHECK-NOT: "fuse.group"
tt.func public @k(%x: !tt.ptr<i32>, %y: !tt.ptr<i32>) {
  %i = tt.get_program_id x : i32
  %to = tt.addptr %y, %i : !tt.ptr<i32>, i32
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c100 = arith.constant 100 : i32
  %first = tt.load %x : !tt.ptr<i32>
  // expected-remark @below {{is not a plain sum, maximum or minimum}}
  %last = scf.for %t = %c0 to %c100 step %c1 iter_args(%v = %first) -> i32 : i32 {
    %square = arith.muli %v, %v : i32
    scf.yield %square : i32
  }
  tt.store %to, %last : !tt.ptr<i32>
  tt.return
}
func.func @main(%x: memref<4xi32>, %y: memref<4xi32>) {
  "fuse.launch"(%x, %y) {kernel = @k, grid = array<i32: 4, 1, 1>} : (memref<4xi32>, memref<4xi32>) -> ()
  return
}

// -----

// A print must happen once, in its own launch.
// CHECK: "fuse.launch"
// CHECK-NOT: "fuse.group"
tt.func public @k(%x: !tt.ptr<i32>, %y: !tt.ptr<i32>) {
  %i = tt.get_program_id x : i32
  %to = tt.addptr %y, %i : !tt.ptr<i32>, i32
  // expected-remark @below {{it holds 'tt.print'}}
  tt.print "i" {hex = false, isSigned = array<i32: 1>} : %i : i32
  tt.store %to, %i : !tt.ptr<i32>
  tt.return
}
func.func @main(%x: memref<4xi32>, %y: memref<4xi32>) {
  "fuse.launch"(%x, %y) {kernel = @k, grid = array<i32: 4, 1, 1>} : (memref<4xi32>, memref<4xi32>) -> ()
  return
}

// -----

// Index arithmetic with no formula, over too many programs.
// CHECK: "fuse.launch"
// CHECK-NOT: "fuse.group"
tt.func public @k(%x: !tt.ptr<i32>, %y: !tt.ptr<i32>) {
  %i = tt.get_program_id x : i32
  %to = tt.addptr %y, %i : !tt.ptr<i32>, i32
  // expected-remark @below {{would be evaluated at 100,000,000 points}}
  %scrambled = arith.muli %i, %i : i32
  %from = tt.addptr %x, %scrambled : !tt.ptr<i32>, i32
  tt.store %from, %i : !tt.ptr<i32>
  tt.return
}
func.func @main(%x: memref<4xi32>, %y: memref<4xi32>) {
  "fuse.launch"(%x, %y) {kernel = @k, grid = array<i32: 100000000, 1, 1>} : (memref<4xi32>, memref<4xi32>) -> ()
  return
}
