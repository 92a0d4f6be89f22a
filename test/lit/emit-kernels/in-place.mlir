// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --fusion=always > %t 2> %t.remarks
// RUN: filecheck %s < %t
// A kernel that overwrites what it reads has every warp read before any stores.
// CHECK: tt.func public @fused
// CHECK: "ttg.barrier"
// CHECK-NOT: tt.load
// CHECK: tt.return
// CHECK-COUNT-1: "fuse.launch"
// CHECK-NOT: "fuse.launch"
func.func @main(%x: memref<16x64xf32>, %z: memref<16x64xf32>) -> (memref<16x64xi8>, memref<16xf32>) {
  "fuse.launch"(%x, %z, %z) {kernel = @add, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xf32>, memref<16x64xf32>) -> () loc("model.py":1:0)
  %q = memref.alloc() : memref<16x64xi8>
  %s = memref.alloc() : memref<16xf32>
  "fuse.launch"(%z, %q, %s) {kernel = @quantize, grid = array<i32: 16, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xi8>, memref<16xf32>) -> () loc("model.py":2:0)
  return %q, %s : memref<16x64xi8>, memref<16xf32>
}
