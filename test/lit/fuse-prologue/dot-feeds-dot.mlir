// RUN: cat %S/../Inputs/kernels.mlir %s | opt-fuse --raise-kernels --fuse-epilogue --fuse-prologue --fuse-producers --fusion=always > %t 2> %t.remarks
// RUN: filecheck %s < %t
// RUN: filecheck --check-prefix=REMARK %s < %t.remarks
// Each of two stacked layers takes its quantizer, and the two dots stay apart.
// CHECK-COUNT-2: "fuse.group"
// CHECK-NOT: "fuse.group"
// REMARK: model.py:5:0: remark: {{.*}} stay apart: {{.*}}[fuse-producers:dot-feeds-dot]
func.func @main(%x: memref<16x64xf32>, %w: memref<64x64xi8>) -> memref<16x64xf32> {
  %q = memref.alloc() : memref<16x64xi8>
  %s = memref.alloc() : memref<16xf32>
  "fuse.launch"(%x, %q, %s) {kernel = @quantize, grid = array<i32: 16, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xi8>, memref<16xf32>) -> () loc("model.py":1:0)
  %c = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q, %w, %c) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":2:0)
  %y = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%c, %s, %y) {kernel = @dequantize, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xi32>, memref<16xf32>, memref<16x64xf32>) -> () loc("model.py":3:0)
  %q2 = memref.alloc() : memref<16x64xi8>
  %s2 = memref.alloc() : memref<16xf32>
  "fuse.launch"(%y, %q2, %s2) {kernel = @quantize, grid = array<i32: 16, 1, 1>}
      : (memref<16x64xf32>, memref<16x64xi8>, memref<16xf32>) -> () loc("model.py":4:0)
  %c2 = memref.alloc() : memref<16x64xi32>
  "fuse.launch"(%q2, %w, %c2) {kernel = @matmul, grid = array<i32: 1, 1, 1>}
      : (memref<16x64xi8>, memref<64x64xi8>, memref<16x64xi32>) -> () loc("model.py":5:0)
  %y2 = memref.alloc() : memref<16x64xf32>
  "fuse.launch"(%c2, %s2, %y2) {kernel = @dequantize, grid = array<i32: 1024, 1, 1>}
      : (memref<16x64xi32>, memref<16xf32>, memref<16x64xf32>) -> () loc("model.py":6:0)
  return %y2 : memref<16x64xf32>
}
