// RUN: opt-fuse --target=h100 --split-input-file %s 2> %t | filecheck %s
// RUN: filecheck --check-prefix=REMARK %s < %t

// An operator that merges with nothing is that operator again.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.launch"
// CHECK: "fuse.torch"{{.*}}op = "aten._softmax.default"
// CHECK: "fuse.torch"{{.*}}op = "aten.cumsum.default"
// REMARK: remark: 'aten.cumsum.default' stays with torch: it has no counterpart{{.*}}[import-aten:torch-operator]
// CHECK-NOT: "fuse.launch"
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xf32>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten._softmax.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, -1, false], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    %t1 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t0, %t1) {op = "aten.cumsum.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, 0], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    return %t1 : memref<4x32xf32>
  }
}

// -----

// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.launch"
// CHECK: "fuse.torch"{{.*}}attention
// REMARK: attention{{.*}} stays with torch
// CHECK-NOT: "fuse.launch"
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<1x2x4x32xbf16>) -> memref<1x2x4x32xbf16> {
    %t0 = memref.alloc() : memref<1x2x4x32xbf16>
    "fuse.torch"(%arg0, %t0) {op = "aten.scaled_dot_product_attention.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 0}, {\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<1x2x4x32xbf16>, memref<1x2x4x32xbf16>) -> ()
    return %t0 : memref<1x2x4x32xbf16>
  }
}

// -----

// Without `fuse.eager`, nothing says how the operators round.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.launch"
// CHECK-COUNT-2: "fuse.torch"
// REMARK: [import-aten:unknown-device]
// CHECK-NOT: "fuse.launch"
module {
  func.func @main(%arg0: memref<4x32xf32>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten.abs.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    %t1 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t0, %t1) {op = "aten.neg.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    return %t1 : memref<4x32xf32>
  }
}
