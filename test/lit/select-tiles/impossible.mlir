// RUN: not opt-fuse --select-tiles --target=v100 %s 2>&1 | filecheck --check-prefix=TARGET %s
// RUN: not opt-fuse --select-tiles=tile=48x64x64 %s 2>&1 | filecheck --check-prefix=SIZE %s
// RUN: not opt-fuse --select-tiles=tile=256x256x512 --target=mi300x %s 2>&1 | filecheck --check-prefix=MEMORY %s
// RUN: not opt-fuse --select-tiles=tile=64x64x64:split_k=3 %s 2>&1 | filecheck --check-prefix=SPLIT %s
// Each error lists what would be valid.
// TARGET: error: unknown target 'v100'; the GPUs are a100, l40s, h100, {{.*}}, and the architectures are sm_80,
// SIZE: error: block_m = 48 is impossible; it must be a power of two
// MEMORY: impossible.mlir:{{.*}} error: {{.*}} 262144 bytes of shared memory {{.*}} 65536 bytes {{.*}} block_m may be 16, 32, 64, 128, 256;
// SPLIT: error: {{.*}} K = 1024 does not split so; split_k may be 1, 2, 4, 8, 16
func.func @main(%a: memref<1024x1024xi8>, %b: memref<1024x1024xi8>, %c: memref<1024x1024xi32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 1024 + k)>} : (memref<1024x1024xi8>) -> tensor<1024x1024xi8>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 1024 + k)>} : (memref<1024x1024xi8>) -> tensor<1024x1024xi8>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<1024x1024xi8>, tensor<1024x1024xi8>) -> tensor<1024x1024xi32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 1024 + n)>} : (memref<1024x1024xi32>, tensor<1024x1024xi32>) -> ()
  }) {names = ["product"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<1024x1024xi8>, memref<1024x1024xi8>, memref<1024x1024xi32>) -> ()
  return
}
