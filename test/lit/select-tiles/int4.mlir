// RUN: opt-fuse --select-tiles --target=h100 %s 2>&1 | filecheck --check-prefix=NVIDIA %s
// RUN: opt-fuse --select-tiles --target=mi300x %s 2>&1 | filecheck --check-prefix=AMD %s
// Packed weights count four bits each, and unpacking them is repeated for each row of tiles.
// NVIDIA: @packed gets the tile 64x128x256, 8 warps, 5 stages, swap_operands=True, word_loads=True:
// AMD: @packed gets the tile 32x32x128, 4 warps, 2 stages, word_loads=True:
func.func @main(%a: memref<64x4096xbf16>, %b: memref<14336x2048xi8>, %c: memref<64x14336xf32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 4096 + k)>} : (memref<64x4096xbf16>) -> tensor<64x4096xbf16>
    %bytes = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 2048 + k floordiv 2)>} : (memref<14336x2048xi8>) -> tensor<14336x4096xi8>
    %shifts = "fuse.iota"() {index = affine_map<(n, k) -> (4 - (k mod 2) * 4)>} : () -> tensor<14336x4096xi8>
    %w = "fuse.map"(%bytes, %shifts) ({
    ^bb0(%byte: i8, %shift: i8):
      %four = arith.constant 4 : i8
      %high = arith.shli %byte, %shift : i8
      %code = arith.shrsi %high, %four : i8
      %value = arith.sitofp %code : i8 to bf16
      "fuse.yield"(%value) : (bf16) -> ()
    }) : (tensor<14336x4096xi8>, tensor<14336x4096xi8>) -> tensor<14336x4096xbf16>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<64x4096xbf16>, tensor<14336x4096xbf16>) -> tensor<64x14336xf32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 14336 + n)>} : (memref<64x14336xf32>, tensor<64x14336xf32>) -> ()
  }) {names = ["packed"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<64x4096xbf16>, memref<14336x2048xi8>, memref<64x14336xf32>) -> ()
  return
}
