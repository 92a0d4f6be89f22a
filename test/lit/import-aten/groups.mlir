// RUN: opt-fuse --import-aten --split-input-file %s | filecheck %s

// (x * 0.3 + y).float(): each op rounds to bf16, and the number stays in f32.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"
// CHECK: arith.mulf {{.*}} : f32
// CHECK: arith.truncf {{.*}} : f32 to bf16
// CHECK: arith.addf {{.*}} : bf16
// CHECK: arith.extf
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xbf16>, %arg1: memref<32xbf16>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xbf16>
    "fuse.torch"(%arg0, %t0) {op = "aten.mul.Tensor", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, 0.3], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xbf16>, memref<4x32xbf16>) -> ()
    %t1 = memref.alloc() : memref<4x32xbf16>
    "fuse.torch"(%t0, %arg1, %t1) {op = "aten.add.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4x32xbf16>, memref<32xbf16>, memref<4x32xbf16>) -> ()
    %t2 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t1, %t2) {op = "aten._to_copy.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {\22dtype\22: {\22torch\22: \22float32\22}}, \22results\22: [1]}"}
        : (memref<4x32xbf16>, memref<4x32xf32>) -> ()
    return %t2 : memref<4x32xf32>
  }
}

// -----

// x / 3 is a multiply on a GPU. A group of one operator keeps it as its origin.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"
// CHECK: arith.mulf
// CHECK: origin = {{.*}} op = "aten.div.Tensor"
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xf32>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten.div.Tensor", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, 3], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    return %t0 : memref<4x32xf32>
  }
}

// -----

// On a CPU it is a division.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"
// CHECK: tt.precise_divf
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "cpu"}} {
  func.func @main(%arg0: memref<4x32xf32>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten.div.Tensor", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, 3], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    return %t0 : memref<4x32xf32>
  }
}

// -----

// Views, `cat` and the maps round them, as in a rotary embedding.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"
// CHECK: names = ["mul", "neg", "cat", "add"]
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xf32>, %arg1: memref<32xf32>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %arg1, %t0) {op = "aten.mul.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4x32xf32>, memref<32xf32>, memref<4x32xf32>) -> ()
    %view1 = memref.reinterpret_cast %arg0 to offset: [16], sizes: [4, 16], strides: [32, 1] : memref<4x32xf32> to memref<4x16xf32, strided<[32, 1], offset: 16>>
    %t2 = memref.alloc() : memref<4x16xf32>
    "fuse.torch"(%view1, %t2) {op = "aten.neg.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x16xf32, strided<[32, 1], offset: 16>>, memref<4x16xf32>) -> ()
    %view3 = memref.reinterpret_cast %arg0 to offset: [0], sizes: [4, 16], strides: [32, 1] : memref<4x32xf32> to memref<4x16xf32, strided<[32, 1]>>
    %t4 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t2, %view3, %t4) {op = "aten.cat.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [[{\22tensor\22: 0}, {\22tensor\22: 1}], -1], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4x16xf32>, memref<4x16xf32, strided<[32, 1]>>, memref<4x32xf32>) -> ()
    %t5 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t0, %t4, %t5) {op = "aten.add.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4x32xf32>, memref<4x32xf32>, memref<4x32xf32>) -> ()
    return %t5 : memref<4x32xf32>
  }
}

// -----

// A map with two readers is stored.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK-COUNT-3: "fuse.group"
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xf32>) -> (memref<4xf32>, memref<4x32xf32>) {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten.abs.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    %t1 = memref.alloc() : memref<4xf32>
    "fuse.torch"(%t0, %t1) {op = "aten.amax.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, [-1]], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4xf32>) -> ()
    %t2 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t0, %t2) {op = "aten.mul.Tensor", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, 2], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    return %t1, %t2 : memref<4xf32>, memref<4x32xf32>
  }
}

// -----

// x.abs() * x.abs(): the repeat is dropped.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"
// CHECK: math.absf
// CHECK-NOT: math.absf
// CHECK: "fuse.write"
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xf32>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten.abs.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    %t1 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t1) {op = "aten.abs.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    %t2 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t0, %t1, %t2) {op = "aten.mul.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4x32xf32>, memref<4x32xf32>, memref<4x32xf32>) -> ()
    return %t2 : memref<4x32xf32>
  }
}

// -----

// With `out=` and in place, the group writes the argument.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"(%arg0, %arg1, %arg2
// CHECK: writes = array<i32: 2>
// CHECK: "fuse.group"(%arg0
// CHECK: writes = array<i32: 0>
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xf32>, %arg1: memref<4x32xf32>, %arg2: memref<4x32xf32>) {
    "fuse.torch"(%arg0, %arg1, %arg2) {op = "aten.add.out", reads = array<i32: 0, 1, 2>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {\22out\22: {\22tensor\22: 2}}, \22results\22: [null]}"}
        : (memref<4x32xf32>, memref<4x32xf32>, memref<4x32xf32>) -> ()
    "fuse.torch"(%arg0) {op = "aten.mul_.Tensor", reads = array<i32: 0>, writes = array<i32: 0>,
        call = "{\22args\22: [{\22tensor\22: 0}, 2], \22kwargs\22: {}, \22results\22: [null]}"}
        : (memref<4x32xf32>) -> ()
    return
  }
}

// -----

// x * 2 does not move past a write to x.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"
// CHECK: names = ["mul"]
// CHECK-COUNT-2: "fuse.group"
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xf32>, %arg1: memref<4x32xf32>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten.mul.Tensor", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}, 2], \22kwargs\22: {}, \22results\22: [1]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    "fuse.torch"(%arg0, %arg1) {op = "aten.copy_.default", reads = array<i32: 0, 1>, writes = array<i32: 0>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [null]}"}
        : (memref<4x32xf32>, memref<4x32xf32>) -> ()
    %t1 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t0, %arg0, %t1) {op = "aten.add.Tensor", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4x32xf32>, memref<4x32xf32>, memref<4x32xf32>) -> ()
    return %t1 : memref<4x32xf32>
  }
}

// -----

// A product of bytes that were cast to f32 for it is a product of the bytes.
// CHECK-LABEL: func.func
// CHECK-NOT: "fuse.torch"
// CHECK: "fuse.group"
// CHECK: "fuse.dot"{{.*}}xi8>) -> tensor<4x32xi32>
// CHECK-NOT: {{"fuse.(group|torch)"}}
module attributes {fuse.eager = {device = "gpu"}} {
  func.func @main(%arg0: memref<4x32xi8>, %arg1: memref<32x32xi8>) -> memref<4x32xf32> {
    %t0 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%arg0, %t0) {op = "aten._to_copy.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {\22dtype\22: {\22torch\22: \22float32\22}}, \22results\22: [1]}"}
        : (memref<4x32xi8>, memref<4x32xf32>) -> ()
    %t1 = memref.alloc() : memref<32x32xf32>
    "fuse.torch"(%arg1, %t1) {op = "aten._to_copy.default", reads = array<i32: 0>, writes = array<i32: 1>,
        call = "{\22args\22: [{\22tensor\22: 0}], \22kwargs\22: {\22dtype\22: {\22torch\22: \22float32\22}}, \22results\22: [1]}"}
        : (memref<32x32xi8>, memref<32x32xf32>) -> ()
    %t2 = memref.alloc() : memref<4x32xf32>
    "fuse.torch"(%t0, %t1, %t2) {op = "aten.mm.default", reads = array<i32: 0, 1>, writes = array<i32: 2>,
        call = "{\22args\22: [{\22tensor\22: 0}, {\22tensor\22: 1}], \22kwargs\22: {}, \22results\22: [2]}"}
        : (memref<4x32xf32>, memref<32x32xf32>, memref<4x32xf32>) -> ()
    return %t2 : memref<4x32xf32>
  }
}
