// RUN: opt-fuse --select-tiles --target=mi300x %s 2>&1 | filecheck %s
// Two things compile without complaint and run slowly, so each gets a remark.
// CHECK: the right operand of @product is not contiguous along K{{.*}}[select-tiles:crosswise-operand]
// CHECK: multiplies float8_e4m3fn, and mi300x has float8_e4m3fnuz{{.*}}[select-tiles:emulated-fp8]
func.func @main(%a: memref<256x256xf8E4M3FN>, %b: memref<256x256xf8E4M3FN>, %c: memref<256x256xf32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 256 + k)>} : (memref<256x256xf8E4M3FN>) -> tensor<256x256xf8E4M3FN>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (k * 256 + n)>} : (memref<256x256xf8E4M3FN>) -> tensor<256x256xf8E4M3FN>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<256x256xf8E4M3FN>, tensor<256x256xf8E4M3FN>) -> tensor<256x256xf32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 256 + n)>} : (memref<256x256xf32>, tensor<256x256xf32>) -> ()
  }) {names = ["product"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<256x256xf8E4M3FN>, memref<256x256xf8E4M3FN>, memref<256x256xf32>) -> ()
  return
}
