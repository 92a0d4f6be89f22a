// RUN: opt-fuse --select-tiles=tile=16x32x64:split_k=2:one_launch=1 --emit-kernels --target=h100 %s | filecheck %s
// The last program to reach a tile's counter adds the parts in order. Nothing runs before the first
// product, so a fill zeroes its counters. It zeroes those of the second.
// CHECK-LABEL: tt.func public @fused_first(
// CHECK: tt.dot
// CHECK: tt.store
// CHECK-NEXT: "ttg.barrier"
// CHECK: tt.atomic_rmw add, acq_rel, gpu
// CHECK: scf.if
// CHECK: %[[FIRST:.*]] = tt.load {{.*}} cacheModifier = cg
// CHECK: %[[SECOND:.*]] = tt.load {{.*}} cacheModifier = cg
// CHECK-NEXT: arith.addi %[[FIRST]], %[[SECOND]]
// CHECK: tt.store
// CHECK-NEXT: }
// CHECK: tt.store {{.*}} : tensor<512x!tt.ptr<i32>>
// CHECK-LABEL: func.func @main
// CHECK: %[[NEXT:.*]] = memref.alloc() : memref<512xi32>
// CHECK: %[[OWN:.*]] = memref.alloc() : memref<512xi32>
// CHECK: "fuse.fill"(%[[OWN]])
// CHECK-NEXT: "fuse.launch"({{.*}}, %[[OWN]], %[[NEXT]], {{.*}} fuse.clears = 5 : i32, fuse.counts = 4 : i32, {{.*}} grid = array<i32: 4, 1, 1>
// CHECK-NOT: fuse.fill
// CHECK: "fuse.launch"({{.*}}, %[[NEXT]], {{.*}} fuse.counts = 4 : i32
func.func @main(%a: memref<4x1024xi8>, %b: memref<64x1024xi8>, %c: memref<4x64xi32>, %d: memref<4x64xi32>) {
  "fuse.group"(%a, %b, %c) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 1024 + k)>} : (memref<4x1024xi8>) -> tensor<4x1024xi8>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 1024 + k)>} : (memref<64x1024xi8>) -> tensor<64x1024xi8>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<4x1024xi8>, tensor<64x1024xi8>) -> tensor<4x64xi32>
    "fuse.write"(%c, %y) {offset = affine_map<(m, n) -> (m * 64 + n)>} : (memref<4x64xi32>, tensor<4x64xi32>) -> ()
  }) {names = ["first"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<4x1024xi8>, memref<64x1024xi8>, memref<4x64xi32>) -> ()
  "fuse.group"(%a, %b, %d) ({
    %x = "fuse.read"(%a) {offset = affine_map<(m, k) -> (m * 1024 + k)>} : (memref<4x1024xi8>) -> tensor<4x1024xi8>
    %w = "fuse.read"(%b) {offset = affine_map<(n, k) -> (n * 1024 + k)>} : (memref<64x1024xi8>) -> tensor<64x1024xi8>
    %y = "fuse.dot"(%x, %w) {lhs_axes = array<i32: 0>, rhs_axes = array<i32: 1>} : (tensor<4x1024xi8>, tensor<64x1024xi8>) -> tensor<4x64xi32>
    "fuse.write"(%d, %y) {offset = affine_map<(m, n) -> (m * 64 + n)>} : (memref<4x64xi32>, tensor<4x64xi32>) -> ()
  }) {names = ["second"], reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<4x1024xi8>, memref<64x1024xi8>, memref<4x64xi32>) -> ()
  return
}
