// RUN: opt-fuse --select-tiles --target=h100 %s | filecheck %s
// RUN: opt-fuse --select-tiles --target=h100 --fusion=always %s | filecheck --check-prefix=ALWAYS %s
// A small product with a long K would leave most cores idle. Parts of K go to a new buffer, and a
// second group adds them one after another. That costs a launch, so `always` does without.
// CHECK: memref.alloc() : memref<16x16x128xf32>
// CHECK: "fuse.dot"{{.*}}(tensor<16x16x4096xbf16>, tensor<128x16x4096xbf16>)
// CHECK: names = ["deep", "partial"]
// CHECK-NOT: "fuse.reduce"
// CHECK-COUNT-15: arith.addf
// CHECK: names = ["deep", "sum"]
// CHECK-NOT: "fuse.group"
// ALWAYS-COUNT-1: "fuse.group"
// ALWAYS-NOT: "fuse.group"
func.func @main(%a: memref<16x65536xbf16>, %b: memref<128x65536xbf16>, %c: memref<16x128xf32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 65536 + k)>} : (memref<16x65536xbf16>) -> tensor<16x65536xbf16>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 65536 + k)>} : (memref<128x65536xbf16>) -> tensor<128x65536xbf16>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<16x65536xbf16>, tensor<128x65536xbf16>) -> tensor<16x128xf32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 128 + n)>} : (memref<16x128xf32>, tensor<16x128xf32>) -> ()
  }) {names = ["deep"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<16x65536xbf16>, memref<128x65536xbf16>, memref<16x128xf32>) -> ()
  return
}
