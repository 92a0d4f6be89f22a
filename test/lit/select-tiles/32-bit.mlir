// RUN: opt-fuse --select-tiles --target=h100 %s 2>&1 | filecheck --check-prefix=NVIDIA %s
// RUN: opt-fuse --select-tiles --target=mi300x %s 2>&1 | filecheck --check-prefix=AMD %s
// IEEE float32 needs more registers for each element, so its tiles are smaller.
// NVIDIA: @single gets the tile 64x128x32, 4 warps, 5 stages:
// AMD: @single gets the tile 64x64x32, 4 warps, 2 stages:
func.func @main(%a: memref<2048x2048xf32>, %b: memref<2048x2048xf32>, %c: memref<2048x2048xf32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 2048 + k)>} : (memref<2048x2048xf32>) -> tensor<2048x2048xf32>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 2048 + k)>} : (memref<2048x2048xf32>) -> tensor<2048x2048xf32>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<2048x2048xf32>, tensor<2048x2048xf32>) -> tensor<2048x2048xf32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 2048 + n)>} : (memref<2048x2048xf32>, tensor<2048x2048xf32>) -> ()
  }) {names = ["single"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<2048x2048xf32>, memref<2048x2048xf32>, memref<2048x2048xf32>) -> ()
  return
}
