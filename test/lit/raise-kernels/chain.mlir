// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels > %t 2> %t.remarks
// RUN: filecheck %s < %t
// Each launch becomes a group that has forgotten its tiling: the K loop and its carried pointers
// are one dot of 64 terms, and the flat index is a row and a column.
// CHECK: "fuse.group"
// CHECK: "fuse.reduce"{{.*}}"arith.maxnumf"{{.*}}(tensor<16x64xf32>) -> tensor<16xf32>
// CHECK: "fuse.group"
// CHECK: "fuse.dot"{{.*}}(tensor<16x64xi8>, tensor<64x64xi8>) -> tensor<16x64xi32>
// CHECK: "fuse.group"
// CHECK: "fuse.read"{{.*}} -> tensor<16xf32>
// CHECK: "fuse.write"{{.*}}tensor<16x64xf32>
// CHECK-NOT: "fuse.group"
// CHECK-NOT: "fuse.launch"
func.func @main(%x: memref<16x64xf32>, %w: memref<64x64xi8>) -> memref<16x64xf32> {
  %q = memref.alloc() : memref<16x64xi8>
  %s = memref.alloc() : memref<16xf32>
  "fuse.launch"(%x, %q, %s) {kernel = @quantize, grid = array<i32: 16, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xi8>, memref<16xf32>) -> () loc("model.py":1:0)
  %c = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q, %w, %c) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":2:0)
  %y = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%c, %s, %y) {kernel = @dequantize, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xi32>, memref<16xf32>, memref<16x64xf32>) -> () loc("model.py":3:0)
  return %y : memref<16x64xf32>
}
