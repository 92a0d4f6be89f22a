// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels --fuse-epilogue --fuse-prologue --fusion=always > %t 2> %t.remarks
// RUN: filecheck %s < %t
// The activations are overwritten after they are quantized, so the dot moves up to the quantizer.
// CHECK: "fuse.group"
// CHECK: "fuse.dot"
// CHECK-NOT: "fuse.group"
// CHECK: "fuse.fill"
// CHECK-NOT: "fuse.group"
func.func @main(%x: memref<16x64xf32>, %w: memref<64x64xi8>) -> memref<16x64xf32> {
  %q = memref.alloc() : memref<16x64xi8>
  %s = memref.alloc() : memref<16xf32>
  "fuse.launch"(%x, %q, %s) {kernel = @quantize, grid = array<i32: 16, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xi8>, memref<16xf32>) -> () loc("model.py":1:0)
  "fuse.fill"(%x) {value = 1.0, reads = array<i32>, writes = array<i32: 0>} : (memref<16x64xf32>) -> ()
  %c = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q, %w, %c) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":3:0)
  %y = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%c, %s, %y) {kernel = @dequantize, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xi32>, memref<16xf32>, memref<16x64xf32>) -> () loc("model.py":4:0)
  return %y : memref<16x64xf32>
}
