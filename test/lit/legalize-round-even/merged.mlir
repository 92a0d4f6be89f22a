// RUN: opt-fuse --target=h100 --legalize-round-even %s | filecheck %s --check-prefixes=CHECK,PTX
// RUN: opt-fuse --target=mi300x --legalize-round-even %s | filecheck %s --check-prefixes=CHECK,PLAIN,BITS
// RUN: opt-fuse --target=h100 --no-inline-asm %s | filecheck %s --check-prefixes=CHECK,PLAIN,CONVERT
// Round, clamp and convert become a saturating pack, or an addition of 1.5 * 2^23.

// What a symmetric clamp makes of NaN depends on the GPU, so it stays the same op.
// CHECK-LABEL: @symmetric
// CHECK: tt.clampf %arg0
// PTX-NEXT: inline_asm "cvt.rn.bf16x2.f32
// PTX-NEXT: inline_asm "{{.*}}cvt.pack.sat.s8.s32.b32 upper, n3, n2, 0; cvt.pack.sat.s8.s32.b32 $0, n1, n0, upper;
// BITS: arith.constant dense<32767>
// CONVERT-NEXT: arith.truncf
// PLAIN: arith.constant dense<0x4B400000>
// PLAIN-NEXT: arith.addf
// PLAIN-NEXT: tt.bitcast
// PLAIN-NEXT: arith.trunci
// CHECK-NEXT: tt.store
tt.func public @symmetric(%x: tensor<64xf32>, %out: tensor<64x!tt.ptr<i8>>) {
  %low = arith.constant dense<-127.0> : tensor<64xf32>
  %high = arith.constant dense<127.0> : tensor<64xf32>
  %narrow = arith.truncf %x : tensor<64xf32> to tensor<64xbf16>
  %wide = arith.extf %narrow : tensor<64xbf16> to tensor<64xf32>
  %whole = tt.extern_elementwise %wide {libname = "", libpath = "", pure = true, symbol = "__nv_rintf"} : (tensor<64xf32>) -> tensor<64xf32>
  %clamped = tt.clampf %whole, %low, %high, propagateNan = none : tensor<64xf32>
  %codes = arith.fptosi %clamped : tensor<64xf32> to tensor<64xi8>
  tt.store %out, %codes : tensor<64x!tt.ptr<i8>>
  tt.return
}

// The minimum turns NaN into 255, and saturation does the work of the maximum.
// CHECK-LABEL: @unsigned
// CHECK: arith.minnumf
// PTX-NEXT: inline_asm "{{.*}}cvt.pack.sat.u8
// PLAIN: arith.maxnumf
// PLAIN: arith.addf
tt.func public @unsigned(%x: tensor<64xf16>, %out: tensor<64x!tt.ptr<i8>>) {
  %low = arith.constant dense<0.0> : tensor<64xf16>
  %high = arith.constant dense<255.0> : tensor<64xf16>
  %whole = math.roundeven %x : tensor<64xf16>
  %below = arith.minnumf %whole, %high : tensor<64xf16>
  %clamped = arith.maxnumf %below, %low : tensor<64xf16>
  %codes = arith.fptoui %clamped : tensor<64xf16> to tensor<64xi8>
  tt.store %out, %codes : tensor<64x!tt.ptr<i8>>
  tt.return
}

// StableHLO's conversion saturates and gives 0 for NaN, just as the pack does.
// CHECK-LABEL: @saturating
// PTX-NEXT: inline_asm "{{.*}}cvt.pack.sat.s8
// PLAIN: arith.cmpf uno
// PLAIN: arith.maxnumf
// PLAIN: arith.minnumf
// PLAIN: arith.addf
tt.func public @saturating(%x: tensor<64xf32>, %out: tensor<64x!tt.ptr<i8>>) {
  %zero = arith.constant dense<0.0> : tensor<64xf32>
  %low = arith.constant dense<-128.0> : tensor<64xf32>
  %high = arith.constant dense<127.0> : tensor<64xf32>
  %is_nan = arith.cmpf uno, %x, %x : tensor<64xf32>
  %number = arith.select %is_nan, %zero, %x : tensor<64xi1>, tensor<64xf32>
  %whole = math.roundeven %number : tensor<64xf32>
  %above = arith.maxnumf %whole, %low : tensor<64xf32>
  %clamped = arith.minnumf %above, %high : tensor<64xf32>
  %codes = arith.fptosi %clamped : tensor<64xf32> to tensor<64xi8>
  tt.store %out, %codes : tensor<64x!tt.ptr<i8>>
  tt.return
}
