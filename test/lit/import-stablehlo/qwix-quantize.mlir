// RUN: opt-fuse --fusion=never %s | filecheck %s --check-prefix=XLA
// RUN: opt-fuse %s | filecheck %s --check-prefix=FUSED
// What JAX exports for Qwix's quantization of bf16[2,256,512] in groups of 128. XLA makes three
// fusions of it: the largest magnitudes, the scales, and the codes.

// XLA-COUNT-3: "fuse.launch"
// XLA-NOT: "fuse.launch"

// FUSED-NOT: stablehlo
// FUSED: func.func @main({{.*}}: memref<2x256x512xbf16>) -> (memref<2x256x512xi8>, memref<2x256x4xbf16>)
// FUSED-COUNT-1: "fuse.launch"
// FUSED-NOT: "fuse.launch"

module @jit_quantize_groups attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<2x256x512xbf16>) -> (tensor<2x256x512xi8> {jax.result_info = "result.qvalue"}, tensor<2x256x4xbf16> {jax.result_info = "result.scale"}) {
    %0 = stablehlo.reshape %arg0 : (tensor<2x256x512xbf16>) -> tensor<2x256x4x128xbf16>
    %1 = stablehlo.abs %0 : tensor<2x256x4x128xbf16>
    %cst = stablehlo.constant dense<0xFF80> : tensor<bf16>
    %2 = stablehlo.reduce(%1 init: %cst) applies stablehlo.maximum across dimensions = [3] : (tensor<2x256x4x128xbf16>, tensor<bf16>) -> tensor<2x256x4xbf16>
    %3 = stablehlo.broadcast_in_dim %2, dims = [0, 1, 2] : (tensor<2x256x4xbf16>) -> tensor<2x256x4x1xbf16>
    %4 = stablehlo.reshape %3 : (tensor<2x256x4x1xbf16>) -> tensor<2x256x4xbf16>
    %cst_0 = stablehlo.constant dense<1.275000e+02> : tensor<bf16>
    %5 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<bf16>) -> tensor<2x256x4xbf16>
    %6 = stablehlo.divide %4, %5 : tensor<2x256x4xbf16>
    %cst_1 = stablehlo.constant dense<1.175490e-38> : tensor<bf16>
    %7 = stablehlo.sqrt %cst_1 : tensor<bf16>
    %8 = stablehlo.broadcast_in_dim %7, dims = [] : (tensor<bf16>) -> tensor<2x256x4xbf16>
    %9 = stablehlo.compare LT, %6, %8, FLOAT : (tensor<2x256x4xbf16>, tensor<2x256x4xbf16>) -> tensor<2x256x4xi1>
    %cst_2 = stablehlo.constant dense<1.000000e+00> : tensor<bf16>
    %10 = stablehlo.broadcast_in_dim %cst_2, dims = [] : (tensor<bf16>) -> tensor<2x256x4xbf16>
    %11 = call @_where(%9, %10, %6) : (tensor<2x256x4xi1>, tensor<2x256x4xbf16>, tensor<2x256x4xbf16>) -> tensor<2x256x4xbf16>
    %12 = stablehlo.reshape %arg0 : (tensor<2x256x512xbf16>) -> tensor<2x256x4x128xbf16>
    %13 = stablehlo.reshape %11 : (tensor<2x256x4xbf16>) -> tensor<2x256x4x1xbf16>
    %14 = stablehlo.broadcast_in_dim %13, dims = [0, 1, 2, 3] : (tensor<2x256x4x1xbf16>) -> tensor<2x256x4x128xbf16>
    %15 = stablehlo.divide %12, %14 : tensor<2x256x4x128xbf16>
    %16 = stablehlo.reshape %15 : (tensor<2x256x4x128xbf16>) -> tensor<2x256x512xbf16>
    %17 = call @round(%16) : (tensor<2x256x512xbf16>) -> tensor<2x256x512xbf16>
    %18 = stablehlo.convert %17 : (tensor<2x256x512xbf16>) -> tensor<2x256x512xi8>
    return %18, %11 : tensor<2x256x512xi8>, tensor<2x256x4xbf16>
  }
  func.func private @_where(%arg0: tensor<2x256x4xi1>, %arg1: tensor<2x256x4xbf16>, %arg2: tensor<2x256x4xbf16>) -> tensor<2x256x4xbf16> {
    %0 = stablehlo.select %arg0, %arg1, %arg2 : tensor<2x256x4xi1>, tensor<2x256x4xbf16>
    return %0 : tensor<2x256x4xbf16>
  }
  func.func private @round(%arg0: tensor<2x256x512xbf16>) -> tensor<2x256x512xbf16> {
    %0 = stablehlo.round_nearest_even %arg0 : tensor<2x256x512xbf16>
    return %0 : tensor<2x256x512xbf16>
  }
}
