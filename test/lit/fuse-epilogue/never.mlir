// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels --fuse-epilogue --fusion=never > %t 2> %t.remarks
// RUN: filecheck %s < %t
// Under `never` nothing is merged.
// CHECK-COUNT-3: "fuse.group"
// CHECK-NOT: "fuse.group"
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
