// RUN: opt-fuse --import-stablehlo --split-input-file %s | filecheck %s

// A reduction takes the maps that feed only it. A map that something else reads is stored.
// CHECK-LABEL: memref<4x8xf32>) -> (memref<4xf32>, memref<4x8xf32>)
// CHECK: "fuse.group"
// CHECK: __nv_expf
// CHECK: "fuse.group"
// CHECK: math.absf
// CHECK: combiner = "arith.maximumf"
// CHECK-NOT: "fuse.group"
func.func @main(%x: tensor<4x8xf32>) -> (tensor<4xf32>, tensor<4x8xf32>) {
  %lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %shared = stablehlo.exponential %x : tensor<4x8xf32>
  %own = stablehlo.abs %shared : tensor<4x8xf32>
  %max = stablehlo.reduce(%own init: %lowest) applies stablehlo.maximum across dimensions = [1]
      : (tensor<4x8xf32>, tensor<f32>) -> tensor<4xf32>
  return %max, %shared : tensor<4xf32>, tensor<4x8xf32>
}

// -----

// A run of same-shaped maps is one group, however many results it has. f32 division is IEEE's.
// CHECK-LABEL: memref<8xf32>) -> (memref<8xf32>, memref<8xf32>)
// CHECK: "fuse.group"
// CHECK: tt.precise_divf
// CHECK-COUNT-2: "fuse.write"
// CHECK-NOT: "fuse.group"
func.func @main(%x: tensor<8xf32>, %y: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %quotient = stablehlo.divide %x, %y : tensor<8xf32>
  %sum = stablehlo.add %quotient, %x : tensor<8xf32>
  return %quotient, %sum : tensor<8xf32>, tensor<8xf32>
}

// -----

// JAX widens int8 and int4 to i32 for a dot. Here it reads packed bytes, and stays in 8 bits.
// CHECK-LABEL: memref<64x16xi8> {fuse.packed = tensor<64x32xi4>}
// CHECK: "fuse.group"
// CHECK: "fuse.dot"{{.*}}(tensor<4x64xi8>, tensor<32x64xi8>) -> tensor<4x32xi32>
// CHECK-NOT: "fuse.group"
func.func @main(%x: tensor<4x64xi8>, %w: tensor<64x32xi4>) -> tensor<4x32xi32> {
  %a = stablehlo.convert %x : (tensor<4x64xi8>) -> tensor<4x64xi32>
  %b = stablehlo.convert %w : (tensor<64x32xi4>) -> tensor<64x32xi32>
  %dot = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0]
      : (tensor<4x64xi32>, tensor<64x32xi32>) -> tensor<4x32xi32>
  return %dot : tensor<4x32xi32>
}

// -----

// A reshape is only a view.
// CHECK-LABEL: memref<2x3xf16>) -> memref<6xf16>
// CHECK-NEXT: memref.reinterpret_cast
// CHECK-NEXT: return
func.func @main(%x: tensor<2x3xf16>) -> tensor<6xf16> {
  %flat = stablehlo.reshape %x : (tensor<2x3xf16>) -> tensor<6xf16>
  return %flat : tensor<6xf16>
}
