// RUN: opt-fuse --select-tiles --emit-kernels --target=h100 %s | filecheck %s
// A GEMV that is written as a sum loads each word once. Its fields go straight into a mantissa.
// CHECK-LABEL: tt.func public @fused_gemv(
// CHECK: tt.load {{.*}}x!tt.ptr<i32>>
// CHECK-NOT: tt.load {{.*}}x!tt.ptr<i32>>
// CHECK-NOT: arith.sitofp
// CHECK-COUNT-7: math.fma
// CHECK-NOT: arith.sitofp
// CHECK: "tt.reduce"
func.func @main(%x: memref<4096xf32>, %w: memref<512x4096xi32>, %y: memref<4096xf32>) {
  "fuse.group"(%x, %w, %y) ({
    %a = "fuse.read"(%x) {offset = affine_map<(n, k) -> (k)>} : (memref<4096xf32>) -> tensor<4096x4096xf32>
    %b = "fuse.read"(%w) {offset = affine_map<(n, k) -> ((k floordiv 8) * 4096 + n)>} : (memref<512x4096xi32>) -> tensor<4096x4096xi32>
    %s = "fuse.iota"() {index = affine_map<(n, k) -> ((k mod 8) * 4)>} : () -> tensor<4096x4096xi32>
    %p = "fuse.map"(%a, %b, %s) ({
    ^bb0(%value: f32, %word: i32, %shift: i32):
      %mask = arith.constant 15 : i32
      %moved = arith.shrsi %word, %shift : i32
      %code = arith.andi %moved, %mask : i32
      %weight = arith.sitofp %code : i32 to f32
      %product = arith.mulf %value, %weight : f32
      "fuse.yield"(%product) : (f32) -> ()
    }) : (tensor<4096x4096xf32>, tensor<4096x4096xi32>, tensor<4096x4096xi32>) -> tensor<4096x4096xf32>
    %t = "fuse.reduce"(%p) {combiner = "arith.addf"} : (tensor<4096x4096xf32>) -> tensor<4096xf32>
    "fuse.write"(%y, %t) {offset = affine_map<(n) -> (n)>} : (memref<4096xf32>, tensor<4096xf32>) -> ()
  }) {names = ["gemv"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<4096xf32>, memref<512x4096xi32>, memref<4096xf32>) -> ()
  return
}
