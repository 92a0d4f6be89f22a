// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels --fuse-producers --fusion=always > %t 2> %t.remarks
// RUN: filecheck %s < %t
// Kernels that share no data stay apart.
// CHECK-COUNT-2: "fuse.group"
// CHECK-NOT: "fuse.group"
func.func @main(%x: memref<16x64xf32>, %z: memref<16x64xf32>) -> (memref<16x64xf32>, memref<16x64xf32>) {
  %y = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%x, %x, %y) {kernel = @add, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xf32>, memref<16x64xf32>) -> () loc("model.py":1:0)
  %h = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%z, %z, %h) {kernel = @add, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xf32>, memref<16x64xf32>) -> () loc("model.py":2:0)
  return %y, %h : memref<16x64xf32>, memref<16x64xf32>
}
