// RUN: opt-fuse --raise-kernels --target=h100 %s | filecheck %s
// RUN: opt-fuse --raise-kernels --target=b200 %s > %t
// RUN: filecheck --check-prefix=NATIVE %s < %t
// An MX dot is a bf16 dot of scaled operands, unless the GPU takes codes and scales as they are.
// CHECK: "fuse.dot"{{.*}}(tensor<16x32xbf16>, tensor<16x32xbf16>) -> tensor<16x16xf32>
// CHECK-NOT: "fuse.launch"
// NATIVE-COUNT-2: "fuse.scaled"{{.*}}group = 32
// NATIVE: "fuse.dot"
tt.func public @mx(%a: !tt.ptr<f8E4M3FN>, %s: !tt.ptr<i8>, %c: !tt.ptr<f32>) {
  %zero = arith.constant dense<0.0> : tensor<16x16xf32>
  %i = tt.make_range {start = 0 : i32, end = 512 : i32} : tensor<512xi32>
  %as = tt.splat %a : !tt.ptr<f8E4M3FN> -> tensor<512x!tt.ptr<f8E4M3FN>>
  %from = tt.addptr %as, %i : tensor<512x!tt.ptr<f8E4M3FN>>, tensor<512xi32>
  %flat = tt.load %from : tensor<512x!tt.ptr<f8E4M3FN>>
  %lhs = tt.reshape %flat : tensor<512xf8E4M3FN> -> tensor<16x32xf8E4M3FN>
  %rhs = tt.trans %lhs {order = array<i32: 1, 0>} : tensor<16x32xf8E4M3FN> -> tensor<32x16xf8E4M3FN>
  %scale = tt.load %s : !tt.ptr<i8>
  %scales = tt.splat %scale : i8 -> tensor<16x1xi8>
  %product = tt.dot_scaled %lhs scale %scales, %rhs scale %scales, %zero lhs = e4m3 rhs = e4m3 {fastMath = false}
      : tensor<16x32xf8E4M3FN>, tensor<16x1xi8> * tensor<32x16xf8E4M3FN>, tensor<16x1xi8> -> tensor<16x16xf32>
  %o = tt.make_range {start = 0 : i32, end = 256 : i32} : tensor<256xi32>
  %cs = tt.splat %c : !tt.ptr<f32> -> tensor<256x!tt.ptr<f32>>
  %to = tt.addptr %cs, %o : tensor<256x!tt.ptr<f32>>, tensor<256xi32>
  %values = tt.reshape %product : tensor<16x16xf32> -> tensor<256xf32>
  tt.store %to, %values : tensor<256x!tt.ptr<f32>>
  tt.return
}
func.func @main(%a: memref<16x32xf8E4M3FN>, %s: memref<1xi8>, %c: memref<16x16xf32>) {
  "fuse.launch"(%a, %s, %c) {kernel = @mx, grid = array<i32: 1, 1, 1>}
      : (memref<16x32xf8E4M3FN>, memref<1xi8>, memref<16x16xf32>) -> ()
  return
}
