// RUN: opt-fuse --import-stablehlo --fold-qdq --split-input-file --verify-diagnostics %s | filecheck %s
// RUN: opt-fuse --split-input-file %s | filecheck %s --check-prefix=DEFAULT

// The default pipeline keeps every dot in bf16.
// DEFAULT-COUNT-3: tt.dot {{.*}}xbf16> *

// Row and channel scales move after the dot, and both dequantizing groups go.
// CHECK: "fuse.group"
// CHECK: "fuse.dot"{{.*}}(tensor<4x64xi8>, tensor<8x64xi8>) -> tensor<4x8xi32>
// CHECK: cause = "rewrite"
// CHECK-NOT: "fuse.group"
func.func @main(%a: tensor<4x64xi8>, %a_scale: tensor<4xbf16>,
                %b: tensor<8x64xi8>, %b_scale: tensor<8xbf16>) -> tensor<4x8xbf16> {
  %a0 = stablehlo.convert %a : (tensor<4x64xi8>) -> tensor<4x64xbf16>
  %as = stablehlo.broadcast_in_dim %a_scale, dims = [0] : (tensor<4xbf16>) -> tensor<4x64xbf16>
  %av = stablehlo.multiply %a0, %as : tensor<4x64xbf16>
  %b0 = stablehlo.convert %b : (tensor<8x64xi8>) -> tensor<8x64xbf16>
  %bs = stablehlo.broadcast_in_dim %b_scale, dims = [0] : (tensor<8xbf16>) -> tensor<8x64xbf16>
  %bv = stablehlo.multiply %b0, %bs : tensor<8x64xbf16>
  // expected-remark @below {{i8 codes in place of bf16 values, and scales afterwards; this changes rounding}}
  %dot = stablehlo.dot_general %av, %bv, contracting_dims = [1] x [1]
      : (tensor<4x64xbf16>, tensor<8x64xbf16>) -> tensor<4x8xbf16>
  return %dot : tensor<4x8xbf16>
}

// -----

// Groups of 32 give a dot for each group, and a sum over the groups.
// CHECK-LABEL: memref<4x96xi8>
// CHECK: "fuse.dot"{{.*}}32xi8>) -> tensor<4x8x3xi32>
// CHECK: combiner = "arith.addf"
// CHECK-NOT: "fuse.group"
func.func @main(%a: tensor<4x96xi8>, %a_scale: tensor<4xbf16>,
                %b: tensor<8x96xi4>, %b_scale: tensor<8x3xbf16>) -> tensor<4x8xbf16> {
  %a0 = stablehlo.convert %a : (tensor<4x96xi8>) -> tensor<4x96xbf16>
  %as = stablehlo.broadcast_in_dim %a_scale, dims = [0] : (tensor<4xbf16>) -> tensor<4x96xbf16>
  %av = stablehlo.multiply %a0, %as : tensor<4x96xbf16>
  %b0 = stablehlo.convert %b : (tensor<8x96xi4>) -> tensor<8x96xbf16>
  %bg = stablehlo.broadcast_in_dim %b_scale, dims = [0, 1] : (tensor<8x3xbf16>) -> tensor<8x3x32xbf16>
  %bs = stablehlo.reshape %bg : (tensor<8x3x32xbf16>) -> tensor<8x96xbf16>
  %bv = stablehlo.multiply %b0, %bs : tensor<8x96xbf16>
  // expected-remark @below {{scales each 32 terms; this changes rounding}}
  %dot = stablehlo.dot_general %av, %bv, contracting_dims = [1] x [1]
      : (tensor<4x96xbf16>, tensor<8x96xbf16>) -> tensor<4x8xbf16>
  return %dot : tensor<4x8xbf16>
}

// -----

// A zero point multiplies the sum of the other codes, in integers.
// CHECK-LABEL: memref<4x128xi8>
// CHECK-DAG: "fuse.dot"{{.*}}-> tensor<4x8xi32>
// CHECK-DAG: combiner = "arith.addi"
// CHECK-NOT: "fuse.group"
func.func @main(%a: tensor<4x128xi8>, %a_scale: tensor<4xbf16>, %a_zero: tensor<4xi8>,
                %b: tensor<8x128xi8>, %b_scale: tensor<8xbf16>) -> tensor<4x8xbf16> {
  %a0 = stablehlo.convert %a : (tensor<4x128xi8>) -> tensor<4x128xbf16>
  %as = stablehlo.broadcast_in_dim %a_scale, dims = [0] : (tensor<4xbf16>) -> tensor<4x128xbf16>
  %az = stablehlo.broadcast_in_dim %a_zero, dims = [0] : (tensor<4xi8>) -> tensor<4x128xi8>
  %af = stablehlo.convert %az : (tensor<4x128xi8>) -> tensor<4x128xbf16>
  %a1 = stablehlo.subtract %a0, %af : tensor<4x128xbf16>
  %av = stablehlo.multiply %a1, %as : tensor<4x128xbf16>
  %b0 = stablehlo.convert %b : (tensor<8x128xi8>) -> tensor<8x128xbf16>
  %bs = stablehlo.broadcast_in_dim %b_scale, dims = [0] : (tensor<8xbf16>) -> tensor<8x128xbf16>
  %bv = stablehlo.multiply %b0, %bs : tensor<8x128xbf16>
  // expected-remark @below {{this changes rounding}}
  %dot = stablehlo.dot_general %av, %bv, contracting_dims = [1] x [1]
      : (tensor<4x128xbf16>, tensor<8x128xbf16>) -> tensor<4x8xbf16>
  return %dot : tensor<4x8xbf16>
}
