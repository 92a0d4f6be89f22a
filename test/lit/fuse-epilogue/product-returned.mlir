// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels --fuse-epilogue --fusion=always > %t 2> %t.remarks
// RUN: filecheck %s < %t
// A product that is returned is still written, once.
// CHECK: "fuse.group"
// CHECK-COUNT-1: "fuse.write"{{.*}}tensor<16x64xi32>
// CHECK-NOT: "fuse.write"{{.*}}tensor<16x64xi32>
// CHECK-NOT: "fuse.group"
func.func @main(%q: memref<16x64xi8>, %s: memref<16xf32>, %w: memref<64x64xi8>) -> (memref<16x64xf32>, memref<16x64xi32>) {
  %c = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q, %w, %c) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":1:0)
  %y = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%c, %s, %y) {kernel = @dequantize, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xi32>, memref<16xf32>, memref<16x64xf32>) -> () loc("model.py":2:0)
  return %y, %c : memref<16x64xf32>, memref<16x64xi32>
}
