// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels --fuse-epilogue --fusion=always > %t 2> %t.remarks
// RUN: filecheck %s < %t
// Two dots whose results one consumer adds stand side by side in one group.
// CHECK: "fuse.group"
// CHECK-COUNT-2: "fuse.dot"
// CHECK-NOT: "fuse.group"
func.func @main(%q: memref<16x64xi8>, %s: memref<16xf32>, %w1: memref<64x64xi8>, %w2: memref<64x64xi8>) -> memref<16x64xf32> {
  %c1 = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q, %w1, %c1) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":1:0)
  %c2 = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q, %w2, %c2) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":2:0)
  %y1 = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%c1, %s, %y1) {kernel = @dequantize, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xi32>, memref<16xf32>, memref<16x64xf32>) -> () loc("model.py":3:0)
  %y2 = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%c2, %s, %y2) {kernel = @dequantize, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xi32>, memref<16xf32>, memref<16x64xf32>) -> () loc("model.py":4:0)
  %y = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%y1, %y2, %y) {kernel = @add, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xf32>, memref<16x64xf32>) -> () loc("model.py":5:0)
  return %y : memref<16x64xf32>
}
