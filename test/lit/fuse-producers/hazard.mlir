// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels --fuse-producers --fusion=always > %t 2> %t.remarks
// RUN: filecheck %s < %t
// RUN: filecheck --check-prefix=REMARK %s < %t.remarks
// The first add needs the old `z` and the second the new one, so neither can pass the fill.
// CHECK-COUNT-2: "fuse.group"
// CHECK-NOT: "fuse.group"
// REMARK: remark: @add and @add stay apart: 'fuse.fill' overwrites an input of @add in between{{.*}}[fuse-producers:hazard]
func.func @main(%x: memref<16x64xf32>, %z: memref<16x64xf32>) -> memref<16x64xf32> {
  %h = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%x, %z, %h) {kernel = @add, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xf32>, memref<16x64xf32>) -> () loc("model.py":1:0)
  "fuse.fill"(%z) {value = 1.0, reads = array<i32>, writes = array<i32: 0>} : (memref<16x64xf32>) -> ()
  %y = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%h, %z, %y) {kernel = @add, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xf32>, memref<16x64xf32>) -> () loc("model.py":3:0)
  return %y : memref<16x64xf32>
}
