// RUN: opt-fuse --select-tiles=tile=16x64x128:swap_operands=1:groups_per_trip=2 --emit-kernels --target=h100 %s | filecheck %s
// The weights are the left operand, and Triton unrolls the loop over scale groups.
// CHECK: scf.for
// CHECK: tt.dot {{.*}} : tensor<64x128xf8E4M3FN> * tensor<128x16xf8E4M3FN> -> tensor<64x16xf32>
// CHECK: math.fma
// CHECK: tt.loop_unroll_factor = 2
// CHECK-COUNT-1: "fuse.launch"
// CHECK-NOT: "fuse.launch"
func.func @main(%a: memref<16x512xf8E4M3FN>, %b: memref<64x512xf8E4M3FN>, %s: memref<64x4xf32>, %c: memref<16x64xf32>) {
  "fuse.group"(%a, %b, %s, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, g, k) -> (m * 512 + g * 128 + k)>} : (memref<16x512xf8E4M3FN>) -> tensor<16x4x128xf8E4M3FN>
    %w = "fuse.read"(%b) {offset = affine_map<(n, g, k) -> (n * 512 + g * 128 + k)>} : (memref<64x512xf8E4M3FN>) -> tensor<64x4x128xf8E4M3FN>
    %scales = "fuse.read"(%s) {offset = affine_map<(m, n, g) -> (n * 4 + g)>} : (memref<64x4xf32>) -> tensor<16x64x4xf32>
    %parts = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0, 2>, rhs_axes = array<i32: 1, 2>} : (tensor<16x4x128xf8E4M3FN>, tensor<64x4x128xf8E4M3FN>) -> tensor<16x64x4xf32>
    %scaled = "fuse.map"(%parts, %scales) ({
    ^bb0(%part: f32, %scale: f32):
      %product = arith.mulf %part, %scale : f32
      "fuse.yield"(%product) : (f32) -> ()
    }) : (tensor<16x64x4xf32>, tensor<16x64x4xf32>) -> tensor<16x64x4xf32>
    %y = "fuse.reduce"(%scaled) {combiner = "arith.addf"} : (tensor<16x64x4xf32>) -> tensor<16x64xf32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 64 + n)>} : (memref<16x64xf32>, tensor<16x64xf32>) -> ()
  }) {names = ["blocks"], reads = array<i32: 0, 1, 2>, writes = array<i32: 3>} : (memref<16x512xf8E4M3FN>, memref<64x512xf8E4M3FN>, memref<64x4xf32>, memref<16x64xf32>) -> ()
  return
}
