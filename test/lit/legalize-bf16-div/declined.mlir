// RUN: opt-fuse --target=h100 --legalize-bf16-div --verify-diagnostics %s | filecheck %s
// RUN: opt-fuse --target=mi300x --legalize-bf16-div --verify-diagnostics %s | filecheck %s
// A reciprocal is exact only between bf16 operands and a bf16 quotient.
// CHECK-COUNT-8: arith.divf

tt.func public @in_f16(%x: tensor<64xf16>, %s: f16, %out: tensor<64x!tt.ptr<f16>>) {
  %b = tt.splat %s : f16 -> tensor<64xf16>
  // expected-remark @below {{stays as written: it is in f16}}
  %q = arith.divf %x, %b : tensor<64xf16>
  tt.store %out, %q : tensor<64x!tt.ptr<f16>>
  tt.return
}

tt.func public @from_f16(%x: tensor<64xf16>, %s: f16, %out: tensor<64x!tt.ptr<f16>>) {
  %a = arith.extf %x : tensor<64xf16> to tensor<64xf32>
  %wide = arith.extf %s : f16 to f32
  %b = tt.splat %wide : f32 -> tensor<64xf32>
  // expected-remark @below {{its dividend is f16}}
  %q = arith.divf %a, %b : tensor<64xf32>
  %r = arith.truncf %q : tensor<64xf32> to tensor<64xf16>
  tt.store %out, %r : tensor<64x!tt.ptr<f16>>
  tt.return
}

tt.func public @in_f32(%x: tensor<64xf32>, %s: f32, %out: tensor<64x!tt.ptr<f32>>) {
  %b = tt.splat %s : f32 -> tensor<64xf32>
  %q = arith.divf %x, %b : tensor<64xf32>
  tt.store %out, %q : tensor<64x!tt.ptr<f32>>
  tt.return
}

tt.func public @f32_dividend(%x: tensor<64xf32>, %s: bf16, %out: tensor<64x!tt.ptr<bf16>>) {
  %wide = arith.extf %s : bf16 to f32
  %b = tt.splat %wide : f32 -> tensor<64xf32>
  // expected-remark @below {{its dividend is f32}}
  %q = arith.divf %x, %b : tensor<64xf32>
  %r = arith.truncf %q : tensor<64xf32> to tensor<64xbf16>
  tt.store %out, %r : tensor<64x!tt.ptr<bf16>>
  tt.return
}

tt.func public @f32_divisor(%x: tensor<64xbf16>, %s: f32, %out: tensor<64x!tt.ptr<bf16>>) {
  %a = arith.extf %x : tensor<64xbf16> to tensor<64xf32>
  %b = tt.splat %s : f32 -> tensor<64xf32>
  // expected-remark @below {{its divisor is f32}}
  %q = arith.divf %a, %b : tensor<64xf32>
  %r = arith.truncf %q : tensor<64xf32> to tensor<64xbf16>
  tt.store %out, %r : tensor<64x!tt.ptr<bf16>>
  tt.return
}

tt.func public @odd_constant(%x: tensor<64xbf16>, %s: f32, %out: tensor<64x!tt.ptr<bf16>>) {
  %a = arith.extf %x : tensor<64xbf16> to tensor<64xf32>
  %b = arith.constant dense<0.1> : tensor<64xf32>
  // expected-remark @below {{is not a bf16 number}}
  %q = arith.divf %a, %b : tensor<64xf32>
  %r = arith.truncf %q : tensor<64xf32> to tensor<64xbf16>
  tt.store %out, %r : tensor<64x!tt.ptr<bf16>>
  tt.return
}

tt.func public @f32_quotient(%x: tensor<64xbf16>, %s: bf16, %out: tensor<64x!tt.ptr<f32>>) {
  %a = arith.extf %x : tensor<64xbf16> to tensor<64xf32>
  %wide = arith.extf %s : bf16 to f32
  %b = tt.splat %wide : f32 -> tensor<64xf32>
  // expected-remark @below {{used without being rounded to bf16}}
  %q = arith.divf %a, %b : tensor<64xf32>
  tt.store %out, %q : tensor<64x!tt.ptr<f32>>
  tt.return
}

tt.func public @towards_zero(%x: tensor<64xbf16>, %s: bf16, %out: tensor<64x!tt.ptr<bf16>>) {
  %a = arith.extf %x : tensor<64xbf16> to tensor<64xf32>
  %wide = arith.extf %s : bf16 to f32
  %b = tt.splat %wide : f32 -> tensor<64xf32>
  // expected-remark @below {{used without being rounded to bf16}}
  %q = arith.divf %a, %b : tensor<64xf32>
  %r = tt.fp_to_fp %q, rounding = rtz : tensor<64xf32> -> tensor<64xbf16>
  tt.store %out, %r : tensor<64x!tt.ptr<bf16>>
  tt.return
}
