// RUN: opt-fuse --import-stablehlo --target=a100 --split-input-file --verify-diagnostics %s | filecheck %s

// The ops on either side of a sort are still imported.
// CHECK: "fuse.group"
// CHECK: "fuse.xla"{{.*}}stablehlo.sort
// CHECK: "fuse.group"
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = stablehlo.abs %x : tensor<8xf32>
  // expected-remark @below {{'sort' stays with XLA: it has no counterpart}}
  %sorted = "stablehlo.sort"(%a) ({
  ^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %less = stablehlo.compare LT, %p, %q : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) {dimension = 0 : i64} : (tensor<8xf32>) -> tensor<8xf32>
  %b = stablehlo.negate %sorted : tensor<8xf32>
  return %b : tensor<8xf32>
}

// -----

// CHECK-NOT: "fuse.group"
func.func @main(%x: tensor<4x4xi32>) -> tensor<4x4xi32> {
  // expected-remark @below {{its operands are integers that do not fit in int8}}
  %dot = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0]
      : (tensor<4x4xi32>, tensor<4x4xi32>) -> tensor<4x4xi32>
  return %dot : tensor<4x4xi32>
}

// -----

func.func @main(%x: tensor<8xf32>) -> tensor<8xf8E4M3FN> {
  // expected-remark @below {{a100 has no float8_e4m3fn}}
  %codes = stablehlo.convert %x : (tensor<8xf32>) -> tensor<8xf8E4M3FN>
  return %codes : tensor<8xf8E4M3FN>
}

// -----

// No buffer holds a complex number, so XLA makes it again where it is used.
// CHECK: "fuse.xla"{{.*}}stablehlo.complex{{.*}}stablehlo.abs
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %z = stablehlo.complex %x, %x : tensor<8xcomplex<f32>>
  // expected-remark @below {{no kernel can hold a tensor<8xcomplex<f32>>}}
  %length = stablehlo.abs %z : (tensor<8xcomplex<f32>>) -> tensor<8xf32>
  return %length : tensor<8xf32>
}

// -----

// expected-error @below {{shapes must be static}}
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  return %x : tensor<?xf32>
}

// -----

// expected-error @below {{must not call itself}}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %again = call @main(%x) : (tensor<8xf32>) -> tensor<8xf32>
  return %again : tensor<8xf32>
}
