// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels --fuse-producers --fusion=always > %t 2> %t.remarks
// RUN: filecheck %s < %t
// Two dots that share their left operand share a launch, and read it once.
// CHECK: "fuse.group"
// CHECK-COUNT-3: "fuse.read"
// CHECK-NOT: "fuse.read"
// CHECK-NOT: "fuse.group"
func.func @main(%q: memref<16x64xi8>, %w1: memref<64x64xi8>, %w2: memref<64x64xi8>) -> (memref<16x64xi32>, memref<16x64xi32>) {
  %c1 = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q, %w1, %c1) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":1:0)
  %c2 = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q, %w2, %c2) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":2:0)
  return %c1, %c2 : memref<16x64xi32>, memref<16x64xi32>
}
