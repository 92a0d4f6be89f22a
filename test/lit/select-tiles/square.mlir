// RUN: opt-fuse --select-tiles --target=h100 %s 2>&1 | filecheck --check-prefix=NVIDIA %s
// RUN: opt-fuse --select-tiles --target=mi300x %s 2>&1 | filecheck --check-prefix=AMD %s
// A large square product gets a large square-ish tile.
// NVIDIA: @square gets the tile 128x256x64, 8 warps, 3 stages, descriptor_loads=True, persistent=1:
// AMD: @square gets the tile 128x256x32, 4 warps, 2 stages:
func.func @main(%a: memref<4096x4096xbf16>, %b: memref<4096x4096xbf16>, %c: memref<4096x4096xf32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 4096 + k)>} : (memref<4096x4096xbf16>) -> tensor<4096x4096xbf16>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 4096 + k)>} : (memref<4096x4096xbf16>) -> tensor<4096x4096xbf16>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<4096x4096xbf16>, tensor<4096x4096xbf16>) -> tensor<4096x4096xf32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 4096 + n)>} : (memref<4096x4096xf32>, tensor<4096x4096xf32>) -> ()
  }) {names = ["square"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<4096x4096xbf16>, memref<4096x4096xbf16>, memref<4096x4096xf32>) -> ()
  return
}
