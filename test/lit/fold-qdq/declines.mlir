// RUN: opt-fuse --import-stablehlo --fold-qdq --split-input-file --verify-diagnostics %s | filecheck %s

// Every group stays: three in each case but the last.
// CHECK-COUNT-11: "fuse.group"
// CHECK-NOT: "fuse.group"

// (-128)^2 * 2^17 is one more than an i32 holds.
func.func @main(%a: tensor<4x131072xi8>, %a_scale: tensor<4xbf16>,
                %b: tensor<8x131072xi8>, %b_scale: tensor<8xbf16>) -> tensor<4x8xbf16> {
  %a0 = stablehlo.convert %a : (tensor<4x131072xi8>) -> tensor<4x131072xbf16>
  %as = stablehlo.broadcast_in_dim %a_scale, dims = [0] : (tensor<4xbf16>) -> tensor<4x131072xbf16>
  %av = stablehlo.multiply %a0, %as : tensor<4x131072xbf16>
  %b0 = stablehlo.convert %b : (tensor<8x131072xi8>) -> tensor<8x131072xbf16>
  %bs = stablehlo.broadcast_in_dim %b_scale, dims = [0] : (tensor<8xbf16>) -> tensor<8x131072xbf16>
  %bv = stablehlo.multiply %b0, %bs : tensor<8x131072xbf16>
  // expected-remark @below {{a sum of 131072 products could reach 2147483648}}
  %dot = stablehlo.dot_general %av, %bv, contracting_dims = [1] x [1]
      : (tensor<4x131072xbf16>, tensor<8x131072xbf16>) -> tensor<4x8xbf16>
  return %dot : tensor<4x8xbf16>
}

// -----

func.func @main(%a: tensor<4x64xi8>, %a_scale: tensor<4x8xbf16>,
                %b: tensor<8x64xi8>, %b_scale: tensor<8xbf16>) -> tensor<4x8xbf16> {
  %a0 = stablehlo.convert %a : (tensor<4x64xi8>) -> tensor<4x64xbf16>
  %ag = stablehlo.broadcast_in_dim %a_scale, dims = [0, 1] : (tensor<4x8xbf16>) -> tensor<4x8x8xbf16>
  %as = stablehlo.reshape %ag : (tensor<4x8x8xbf16>) -> tensor<4x64xbf16>
  %av = stablehlo.multiply %a0, %as : tensor<4x64xbf16>
  %b0 = stablehlo.convert %b : (tensor<8x64xi8>) -> tensor<8x64xbf16>
  %bs = stablehlo.broadcast_in_dim %b_scale, dims = [0] : (tensor<8xbf16>) -> tensor<8x64xbf16>
  %bv = stablehlo.multiply %b0, %bs : tensor<8x64xbf16>
  // expected-remark @below {{a scale or a zero point changes every 8 terms}}
  %dot = stablehlo.dot_general %av, %bv, contracting_dims = [1] x [1]
      : (tensor<4x64xbf16>, tensor<8x64xbf16>) -> tensor<4x8xbf16>
  return %dot : tensor<4x8xbf16>
}

// -----

func.func @main(%a: tensor<4x64xf8E4M3FN>, %a_scale: tensor<4xbf16>,
                %b: tensor<8x64xi8>, %b_scale: tensor<8xbf16>) -> tensor<4x8xbf16> {
  %a0 = stablehlo.convert %a : (tensor<4x64xf8E4M3FN>) -> tensor<4x64xbf16>
  %as = stablehlo.broadcast_in_dim %a_scale, dims = [0] : (tensor<4xbf16>) -> tensor<4x64xbf16>
  %av = stablehlo.multiply %a0, %as : tensor<4x64xbf16>
  %b0 = stablehlo.convert %b : (tensor<8x64xi8>) -> tensor<8x64xbf16>
  %bs = stablehlo.broadcast_in_dim %b_scale, dims = [0] : (tensor<8xbf16>) -> tensor<8x64xbf16>
  %bv = stablehlo.multiply %b0, %bs : tensor<8x64xbf16>
  // expected-remark @below {{h100 has no dot of f8E4M3FN and i8}}
  %dot = stablehlo.dot_general %av, %bv, contracting_dims = [1] x [1]
      : (tensor<4x64xbf16>, tensor<8x64xbf16>) -> tensor<4x8xbf16>
  return %dot : tensor<4x8xbf16>
}

// -----

// Only the weights are quantized.
func.func @main(%av: tensor<4x64xbf16>,
                %b: tensor<8x64xi8>, %b_scale: tensor<8xbf16>) -> tensor<4x8xbf16> {
  %b0 = stablehlo.convert %b : (tensor<8x64xi8>) -> tensor<8x64xbf16>
  %bs = stablehlo.broadcast_in_dim %b_scale, dims = [0] : (tensor<8xbf16>) -> tensor<8x64xbf16>
  %bv = stablehlo.multiply %b0, %bs : tensor<8x64xbf16>
  // expected-remark @below {{its left operand does not come from codes}}
  %dot = stablehlo.dot_general %av, %bv, contracting_dims = [1] x [1]
      : (tensor<4x64xbf16>, tensor<8x64xbf16>) -> tensor<4x8xbf16>
  return %dot : tensor<4x8xbf16>
}
