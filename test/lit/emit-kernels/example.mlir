// RUN: opt-fuse %root/examples/w8a8_decode.mlir > %t
// RUN: filecheck %s < %t
// RUN: opt-fuse %t | diff %t -
// RUN: opt-fuse --target=mi300x %root/examples/w8a8_decode.mlir | filecheck %s
// The example is one launch on both vendors, with no mask since every axis divides evenly, and a
// second run changes no byte.
// CHECK-NOT: arith.cmpi
// CHECK-COUNT-1: "fuse.launch"
// CHECK-NOT: "fuse.launch"
