// RUN: cat %S/../Inputs/kernels.mlir %s > %t.in
// RUN: opt-fuse --fusion=always --target=h100 %t.in 2> %t.remarks | filecheck %s
// RUN: opt-fuse --fusion=always --target=mi300x %t.in 2> %t.remarks | filecheck %s --check-prefix=PLAIN
// RUN: opt-fuse --fusion=always --no-inline-asm %t.in 2> %t.remarks | filecheck %s --check-prefix=PLAIN
// The weights are requested first, and all else waits. Only the first launch knows its successor.
// CHECK: tt.func public @fused
// CHECK-NOT: {{tt.load|tt.store|scf.for}}
// CHECK: prefetch.global.L2
// CHECK-NOT: {{tt.load|tt.store|scf.for}}
// CHECK: griddepcontrol.wait
// CHECK: griddepcontrol.launch_dependents
// CHECK: tt.dot
// CHECK: "fuse.launch"({{.*}}, %c1_i32{{[_0-9]*}}) {{.*}}launch_pdl = true
// CHECK: "fuse.launch"({{.*}}, %c0_i32{{[_0-9]*}}) {{.*}}launch_pdl = true
// PLAIN-NOT: {{prefetch.global|griddepcontrol|launch_pdl}}
// PLAIN: "fuse.launch"
// PLAIN-NOT: launch_pdl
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
