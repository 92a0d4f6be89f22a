// RUN: opt-fuse --select-tiles=tile=16x64x128:word_loads=1 --emit-kernels --target=h100 %s | filecheck %s
// RUN: opt-fuse --select-tiles=tile=16x64x128:word_loads=1 --emit-kernels --target=mi300x %s | filecheck --check-prefix=AMD %s
// Bytes of two signed codes are read as words of eight. NVIDIA unpacks pairs, flips each sign bit
// into the float 128, and takes 136 off. AMD converts bytes.
// CHECK: tt.load {{.*}} : tensor<16x64x!tt.ptr<i32>>
// CHECK-COUNT-4: tt.elementwise_inline_asm "{{.*}}lop3
// CHECK: arith.constant dense<1.360000e+02> : tensor<128x64xbf16>
// CHECK-NOT: arith.sitofp
// CHECK: tt.dot
// AMD: tt.load {{.*}} : tensor<16x64x!tt.ptr<i32>>
// AMD-NOT: inline_asm
// AMD: arith.uitofp {{.*}} to tensor<128x64xf32>
// AMD: tt.dot
func.func @main(%a: memref<16x256xbf16>, %b: memref<64x128xi8>, %c: memref<16x64xf32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 256 + k)>} : (memref<16x256xbf16>) -> tensor<16x256xbf16>
    %bytes = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 128 + k floordiv 2)>} : (memref<64x128xi8>) -> tensor<64x256xi8>
    %shifts = "fuse.iota"() {index = affine_map<(n, k) -> (4 - (k mod 2) * 4)>} : () -> tensor<64x256xi8>
    %w = "fuse.map"(%bytes, %shifts) ({
    ^bb0(%byte: i8, %shift: i8):
      %four = arith.constant 4 : i8
      %high = arith.shli %byte, %shift : i8
      %code = arith.shrsi %high, %four : i8
      %value = arith.sitofp %code : i8 to bf16
      "fuse.yield"(%value) : (bf16) -> ()
    }) : (tensor<64x256xi8>, tensor<64x256xi8>) -> tensor<64x256xbf16>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<16x256xbf16>, tensor<64x256xbf16>) -> tensor<16x64xf32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 64 + n)>} : (memref<16x64xf32>, tensor<16x64xf32>) -> ()
  }) {names = ["packed"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<16x256xbf16>, memref<64x128xi8>, memref<16x64xf32>) -> ()
  return
}
