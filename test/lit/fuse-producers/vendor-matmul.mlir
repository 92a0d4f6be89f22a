// RUN: opt-fuse --target=h100 %s 2> %t | filecheck %s
// RUN: filecheck --check-prefix=REMARK %s < %t
// With many rows, one launch less does not make up for the vendor's loop.
// CHECK-NOT: "fuse.launch"
// CHECK-COUNT-2: "fuse.torch"{{.*}}op = "aten.mm.default"
// CHECK-NOT: "fuse.launch"
// REMARK: model.py:2:0: remark: @mm and @mm stay apart: the vendor's library keeps the matmul: predicted {{.*}}[fuse-producers:vendor-matmul]
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%x: memref<4096x4096xbf16>, %wq: memref<4096x4096xbf16>, %wk: memref<4096x1024xbf16>)
      -> (memref<4096x4096xbf16>, memref<4096x1024xbf16>) {
    %q = memref.alloc() : memref<4096x4096xbf16>
    "fuse.torch"(%x, %wq, %q) {op = "aten.mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4096x4096xbf16>, memref<4096x4096xbf16>, memref<4096x4096xbf16>) -> () loc("model.py":1:0)
    %k = memref.alloc() : memref<4096x1024xbf16>
    "fuse.torch"(%x, %wk, %k) {op = "aten.mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4096x4096xbf16>, memref<4096x1024xbf16>, memref<4096x1024xbf16>) -> () loc("model.py":2:0)
    return %q, %k : memref<4096x4096xbf16>, memref<4096x1024xbf16>
  }
}
