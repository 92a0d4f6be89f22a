// RUN: opt-fuse --import-aten --fuse-producers --select-tiles=tile=16x32x32 --emit-kernels --fusion=always --target=mi300x %s 2> %t | filecheck %s
// Products of different widths are one launch. Each program takes one branch, and the grid has
// three tiles of the first product and one of the second.
// CHECK: tt.func
// CHECK: scf.if
// CHECK: tt.dot
// CHECK: } else {
// CHECK: tt.dot
// CHECK-NOT: tt.dot
// CHECK: "fuse.launch"{{.*}}grid = array<i32: 4
// CHECK-NOT: "fuse.launch"
// CHECK-NOT: "fuse.torch"
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%x: memref<16x64xbf16>, %wq: memref<64x96xbf16>, %wk: memref<64x32xbf16>)
      -> (memref<16x96xbf16>, memref<16x32xbf16>) {
    %q = memref.alloc() : memref<16x96xbf16>
    "fuse.torch"(%x, %wq, %q) {op = "aten.mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<16x64xbf16>, memref<64x96xbf16>, memref<16x96xbf16>) -> () loc("model.py":1:0)
    %k = memref.alloc() : memref<16x32xbf16>
    "fuse.torch"(%x, %wk, %k) {op = "aten.mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<16x64xbf16>, memref<64x32xbf16>, memref<16x32xbf16>) -> () loc("model.py":2:0)
    return %q, %k : memref<16x96xbf16>, memref<16x32xbf16>
  }
}
