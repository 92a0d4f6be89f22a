// RUN: opt-fuse --select-tiles=tile=64x64x512:num_stages=4 --emit-kernels --fit-tiles --target=l40s %s > %t 2> %t.remarks
// RUN: cat %t.remarks %t | filecheck %s
// One stage of this tile fits, so only Triton can say that its pipeline does not.
// CHECK: needs {{[0-9]+}} bytes of shared memory, and l40s has 101376, so it gives way to the tile {{.*}}[fit-tiles:gave-way]
// CHECK-COUNT-1: tt.func
// CHECK-NOT: tt.func
// CHECK-COUNT-1: "fuse.launch"
// CHECK-NOT: "fuse.launch"
func.func @main(%a: memref<64x4096xi8>, %b: memref<256x4096xi8>, %c: memref<64x256xi32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 4096 + k)>} : (memref<64x4096xi8>) -> tensor<64x4096xi8>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 4096 + k)>} : (memref<256x4096xi8>) -> tensor<256x4096xi8>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<64x4096xi8>, tensor<256x4096xi8>) -> tensor<64x256xi32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 256 + n)>} : (memref<64x256xi32>, tensor<64x256xi32>) -> ()
  }) {names = ["product"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<64x4096xi8>, memref<256x4096xi8>, memref<64x256xi32>) -> ()
  return
}
