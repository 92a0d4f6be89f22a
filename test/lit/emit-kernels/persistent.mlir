// RUN: opt-fuse --select-tiles=tile=128x128x64:num_warps=8:persistent=1:descriptor_loads=1:descriptor_stores=1 \
// RUN:     --emit-kernels --target=h100 %s 2> %t.remarks | filecheck %s
// There is a program for each core. Each steps through the tiles by the size of the
// grid, in a loop that Triton flattens, and moves them through descriptors.
// CHECK: %[[FIRST:.*]] = tt.get_program_id x
// CHECK: %[[STEP:.*]] = tt.get_num_programs x
// CHECK: scf.for %{{.*}} = %[[FIRST]] to %{{.*}} step %[[STEP]]
// CHECK: scf.for
// CHECK-COUNT-2: tt.descriptor_load
// CHECK: tt.dot
// CHECK: tt.descriptor_store
// CHECK: tt.flatten
// CHECK: "fuse.launch"{{.*}}persistent = 1{{.*}}grid = array<i32: 132, 1, 1>
func.func @main(%a: memref<4096x4096xbf16>, %b: memref<4096x4096xbf16>, %c: memref<4096x4096xf32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 4096 + k)>} : (memref<4096x4096xbf16>) -> tensor<4096x4096xbf16>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 4096 + k)>} : (memref<4096x4096xbf16>) -> tensor<4096x4096xbf16>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<4096x4096xbf16>, tensor<4096x4096xbf16>) -> tensor<4096x4096xf32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 4096 + n)>} : (memref<4096x4096xf32>, tensor<4096x4096xf32>) -> ()
  }) {names = ["large"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<4096x4096xbf16>, memref<4096x4096xbf16>, memref<4096x4096xf32>) -> ()
  return
}
