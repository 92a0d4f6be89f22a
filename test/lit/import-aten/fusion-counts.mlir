// RUN: opt-fuse --fusion=always --target=h100 --split-input-file %s | filecheck %s

// A quantizer, `_int_mm` and the scale after it.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.launch"
// CHECK-NOT: {{"fuse.(launch|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<32x64xf32>, %arg1: memref<32x64xi8>) -> memref<32x32xf32> {
    %t0 = memref.alloc() : memref<32x64xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten.abs.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<32x64xf32>, memref<32x64xf32>) -> ()
    %t1 = memref.alloc() : memref<32x1xf32>
    "fuse.torch"(%t0, %t1) {op = "aten.amax.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, [-1], true], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<32x64xf32>, memref<32x1xf32>) -> ()
    %t2 = memref.alloc() : memref<32x64xf32>
    "fuse.torch"(%arg0, %t1, %t2) {op = "aten.div.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<32x64xf32>, memref<32x1xf32>, memref<32x64xf32>) -> ()
    %t3 = memref.alloc() : memref<32x64xf32>
    "fuse.torch"(%t2, %t3) {op = "aten.round.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<32x64xf32>, memref<32x64xf32>) -> ()
    %t4 = memref.alloc() : memref<32x64xi8>
    "fuse.torch"(%t3, %t4) {op = "aten._to_copy.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {\22dtype\22: {\22torch\22: \22int8\22}}, \22results\22: [1]}"}
        : (memref<32x64xf32>, memref<32x64xi8>) -> ()
    %view5 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [64, 32], strides: [1, 64] : memref<32x64xi8> to memref<64x32xi8, strided<[1, 64]>>
    %t6 = memref.alloc() : memref<32x32xi32>
    "fuse.torch"(%t4, %view5, %t6) {op = "aten._int_mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<32x64xi8>, memref<64x32xi8, strided<[1, 64]>>, memref<32x32xi32>) -> ()
    %t7 = memref.alloc() : memref<32x32xf32>
    "fuse.torch"(%t6, %t1, %t7) {op = "aten.mul.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<32x32xi32>, memref<32x1xf32>, memref<32x32xf32>) -> ()
    return %t7 : memref<32x32xf32>
  }
}

// -----

// A layer norm, `addmm` and an activation.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.launch"
// CHECK-NOT: {{"fuse.(launch|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x64xbf16>, %arg1: memref<32x64xbf16>, %arg2: memref<32xbf16>) -> memref<4x32xbf16> {
    %t0 = memref.alloc() : memref<4x64xbf16>
    "fuse.torch"(%arg0, %t0) {op = "aten.native_layer_norm.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, [64], null, null, 1e-05], \22kwargs\22: {}, \22results\22: [1, null, null]}"}
        : (memref<4x64xbf16>, memref<4x64xbf16>) -> ()
    %view1 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [64, 32], strides: [1, 64] : memref<32x64xbf16> to memref<64x32xbf16, strided<[1, 64]>>
    %t2 = memref.alloc() : memref<4x32xbf16>
    "fuse.torch"(%arg2, %t0, %view1, %t2) {op = "aten.addmm.default", reads = array<i32: 0, 1, 2>, writes = array<i32: 3>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}, {\22tensor\22: 2}], \22kwargs\22: {}, \22results\22: [3]}"}
        : (memref<32xbf16>, memref<4x64xbf16>, memref<64x32xbf16, strided<[1, 64]>>, memref<4x32xbf16>) -> ()
    %t3 = memref.alloc() : memref<4x32xbf16>
    "fuse.torch"(%t2, %t3) {op = "aten.gelu.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xbf16>, memref<4x32xbf16>) -> ()
    return %t3 : memref<4x32xbf16>
  }
}

// -----

// A softmax into `bmm`.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.launch"
// CHECK-NOT: {{"fuse.(launch|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<2x16x32xbf16>, %arg1: memref<2x32x16xbf16>) -> memref<2x16x16xbf16> {
    %t0 = memref.alloc() : memref<2x16x32xbf16>
    "fuse.torch"(%arg0, %t0) {op = "aten._softmax.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, -1, false], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<2x16x32xbf16>, memref<2x16x32xbf16>) -> ()
    %t1 = memref.alloc() : memref<2x16x16xbf16>
    "fuse.torch"(%t0, %arg1, %t1) {op = "aten.bmm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<2x16x32xbf16>, memref<2x32x16xbf16>, memref<2x16x16xbf16>) -> ()
    return %t1 : memref<2x16x16xbf16>
  }
}

// -----

// A cast into `_scaled_mm`.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.launch"
// CHECK-NOT: {{"fuse.(launch|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<16x64xbf16>, %arg1: memref<32x64xf8E4M3FN>, %arg2: memref<f32>) -> memref<16x32xbf16> {
    %t0 = memref.alloc() : memref<16x64xf8E4M3FN>
    "fuse.torch"(%arg0, %t0) {op = "aten._to_copy.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {\22dtype\22: {\22torch\22: \22float8_e4m3fn\22}}, \22results\22: [1]}"}
        : (memref<16x64xbf16>, memref<16x64xf8E4M3FN>) -> ()
    %view1 = memref.reinterpret_cast %arg1 to offset: [0], sizes: [64, 32], strides: [1, 64] : memref<32x64xf8E4M3FN> to memref<64x32xf8E4M3FN, strided<[1, 64]>>
    %t2 = memref.alloc() : memref<16x32xbf16>
    "fuse.torch"(%t0, %view1, %arg2, %t2) {op = "aten._scaled_mm.default", reads = array<i32: 0, 1, 2>, writes = array<i32: 3>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}, {\22tensor\22: 2}, {\22tensor\22: 2}, null, null, {\22torch\22: \22bfloat16\22}], \22kwargs\22: {}, \22results\22: [3]}"}
        : (memref<16x64xf8E4M3FN>, memref<64x32xf8E4M3FN, strided<[1, 64]>>, memref<f32>, memref<16x32xbf16>) -> ()
    return %t2 : memref<16x32xbf16>
  }
}

// -----

// One `mm` does not go into another.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK-COUNT-2: "fuse.launch"
// CHECK-NOT: {{"fuse.(launch|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<16x32xbf16>, %arg1: memref<32x32xbf16>) -> memref<16x32xbf16> {
    %t0 = memref.alloc() : memref<16x32xbf16>
    "fuse.torch"(%arg0, %arg1, %t0) {op = "aten.mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<16x32xbf16>, memref<32x32xbf16>, memref<16x32xbf16>) -> ()
    %t1 = memref.alloc() : memref<16x32xbf16>
    "fuse.torch"(%t0, %t1) {op = "aten.relu.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<16x32xbf16>, memref<16x32xbf16>) -> ()
    %t2 = memref.alloc() : memref<16x32xbf16>
    "fuse.torch"(%t1, %arg1, %t2) {op = "aten.mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<16x32xbf16>, memref<32x32xbf16>, memref<16x32xbf16>) -> ()
    %t3 = memref.alloc() : memref<16x32xbf16>
    "fuse.torch"(%t2, %arg0, %t3) {op = "aten.add.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<16x32xbf16>, memref<16x32xbf16>, memref<16x32xbf16>) -> ()
    return %t3 : memref<16x32xbf16>
  }
}
