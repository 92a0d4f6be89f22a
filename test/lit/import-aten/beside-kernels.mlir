// RUN: cat %S/../Inputs/kernels.mlir %s | sed -e '1i module attributes {fuse.eager = {device = "gpu"}} {' -e '$a }' > %t
// RUN: opt-fuse --import-aten --raise-kernels --fuse-epilogue --fuse-prologue --fuse-producers --fusion=always %t | filecheck %s
// RUN: opt-fuse --fusion=never %t | filecheck --check-prefix=NEVER %s
// Torch operators merge before, between and after Triton kernels.
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"
// CHECK-NOT: "fuse.group"
// CHECK-NOT: "fuse.torch"
// NEVER-COUNT-3: "fuse.torch"
func.func @main(%x: memref<16x64xf32>, %w: memref<64x64xi8>) -> memref<16x64xf32> {
  %r = memref.alloc() : memref<16x64xf32>
  "fuse.torch"(%x, %r) {op = "aten.relu.default", reads = array<i32: 0>, writes = array<i32: 1>,
      call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
      : (memref<16x64xf32>, memref<16x64xf32>) -> ()
  %q = memref.alloc() : memref<16x64xi8>
  %s = memref.alloc() : memref<16xf32>
  "fuse.launch"(%r, %q, %s) {kernel = @quantize, grid = array<i32: 16, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xi8>, memref<16xf32>) -> ()
  %wt = memref.reinterpret_cast %w to offset: [0], sizes: [64, 64], strides: [1, 64]
      : memref<64x64xi8> to memref<64x64xi8, strided<[1, 64]>>
  %c = memref.alloc() : memref<16x64xi32>
  "fuse.torch"(%q, %wt, %c) {op = "aten._int_mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
      call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
      : (memref<16x64xi8>, memref<64x64xi8, strided<[1, 64]>>, memref<16x64xi32>) -> ()
  %y = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%c, %s, %y) {kernel = @dequantize, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xi32>, memref<16xf32>, memref<16x64xf32>) -> ()
  "fuse.torch"(%y, %x) {op = "aten.add_.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 0>,
      call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [null]}"}
      : (memref<16x64xf32>, memref<16x64xf32>) -> ()
  return %y : memref<16x64xf32>
}
