// RUN: opt-fuse %root/examples/w8a8_decode.mlir | filecheck %s
// One row needs no matrix instruction. The weights are loaded as words, before the row's maximum.
// CHECK-LABEL: tt.func
// CHECK-NOT: tt.reduce
// CHECK: tt.load {{.*}} : tensor<16x1024x!tt.ptr<i32>>
// CHECK: tt.reduce
// CHECK-NOT: tt.dot
// CHECK: tt.extern_elementwise {{.*}}llvm.nvvm.idp4a.s.s
// CHECK-NOT: tt.dot
// CHECK: tt.return
// CHECK-COUNT-1: "fuse.launch"
// CHECK-NOT: "fuse.launch"
