// RUN: opt-fuse --target=h100 --legalize-round-even --verify-diagnostics %s | filecheck %s
// RUN: opt-fuse --target=mi300x --legalize-round-even --verify-diagnostics %s | filecheck %s
// Where a merged sequence could differ, the rounding is lowered alone and the conversion stays.

// CHECK-LABEL: @no_clamp
// CHECK: rint
// CHECK: arith.fptosi
tt.func public @no_clamp(%x: f32, %out: !tt.ptr<i8>) {
  %whole = math.roundeven %x : f32
  // expected-remark @below {{not merged: nothing keeps the value within [-128, 127]}}
  %code = arith.fptosi %whole : f32 to i8
  tt.store %out, %code : !tt.ptr<i8>
  tt.return
}

// CHECK-LABEL: @limit_at_run_time
// CHECK: rint
// CHECK: arith.fptosi
tt.func public @limit_at_run_time(%x: f32, %low: f32, %high: f32, %out: !tt.ptr<i8>) {
  %whole = math.roundeven %x : f32
  // expected-remark @below {{a limit is not a constant}}
  %clamped = tt.clampf %whole, %low, %high, propagateNan = none : f32
  %code = arith.fptosi %clamped : f32 to i8
  tt.store %out, %code : !tt.ptr<i8>
  tt.return
}

// CHECK-LABEL: @too_wide
// CHECK: rint
// CHECK: arith.fptosi
tt.func public @too_wide(%x: f32, %out: !tt.ptr<i32>) {
  %whole = math.roundeven %x : f32
  // expected-remark @below {{nothing keeps the value within ±4194304}}
  %code = arith.fptosi %whole : f32 to i32
  tt.store %out, %code : !tt.ptr<i32>
  tt.return
}

// CHECK-LABEL: @nan_lands_outside
// CHECK: rint
// CHECK: arith.fptosi
tt.func public @nan_lands_outside(%x: f32, %out: !tt.ptr<i8>) {
  %low = arith.constant 2.0 : f32
  %high = arith.constant 9.0 : f32
  %whole = math.roundeven %x : f32
  %clamped = tt.clampf %whole, %low, %high, propagateNan = all : f32
  // expected-remark @below {{NaN passes the clamp}}
  %code = arith.fptosi %clamped : f32 to i8
  tt.store %out, %code : !tt.ptr<i8>
  tt.return
}

// CHECK-LABEL: @narrowed
// CHECK: rint
// CHECK: arith.fptosi
tt.func public @narrowed(%x: f32, %out: !tt.ptr<i8>) {
  %low = arith.constant -127.0 : f32
  %high = arith.constant 127.0 : f32
  %zero = arith.constant 0.0 : f32
  %whole = math.roundeven %x : f32
  %clamped = tt.clampf %whole, %low, %high, propagateNan = none : f32
  %positive = arith.maxnumf %clamped, %zero : f32
  // expected-remark @below {{a symmetric clamp, which may see NaN, is narrowed}}
  %code = arith.fptosi %positive : f32 to i8
  tt.store %out, %code : !tt.ptr<i8>
  tt.return
}
