// RUN: opt-fuse --select-tiles --target=h100 %s 2>&1 | filecheck --check-prefix=NVIDIA %s
// RUN: opt-fuse --select-tiles --target=mi300x %s 2>&1 | filecheck --check-prefix=AMD %s
// With few rows the weights dominate: narrow tiles fill the cores, and K tiles are long.
// NVIDIA: @skinny gets the tile 16x32x512, 4 warps, 5 stages:
// AMD: @skinny gets the tile 16x16x512, 1 warp, 2 stages:
func.func @main(%a: memref<16x4096xi8>, %b: memref<4096x4096xi8>, %c: memref<16x4096xi32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 4096 + k)>} : (memref<16x4096xi8>) -> tensor<16x4096xi8>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 4096 + k)>} : (memref<4096x4096xi8>) -> tensor<4096x4096xi8>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<16x4096xi8>, tensor<4096x4096xi8>) -> tensor<16x4096xi32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 4096 + n)>} : (memref<16x4096xi32>, tensor<16x4096xi32>) -> ()
  }) {names = ["skinny"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<16x4096xi8>, memref<4096x4096xi8>, memref<16x4096xi32>) -> ()
  return
}
