// RUN: opt-fuse --target=h100 --legalize-round-even %s | filecheck %s -DF32=__nv_rintf -DF64=__nv_rint
// RUN: opt-fuse --target=mi300x --legalize-round-even %s | filecheck %s -DF32=__ocml_rint_f32 -DF64=__ocml_rint_f64
// Rounding that no conversion follows becomes the target's own call, in f32 for narrower types.

// CHECK: arith.extf {{.*}} : bf16 to f32
// CHECK-NEXT: symbol = "[[F32]]"
// CHECK-NEXT: arith.truncf {{.*}} : f32 to bf16
// CHECK-NEXT: arith.extf {{.*}} : f16 to f32
// CHECK-NEXT: symbol = "[[F32]]"
// CHECK-NEXT: arith.truncf {{.*}} : f32 to f16
// CHECK-NEXT: symbol = "[[F32]]"
// CHECK-NEXT: symbol = "[[F64]]"
// CHECK-NEXT: symbol = "[[F32]]"
// CHECK-NEXT: symbol = "[[F64]]"
// CHECK-NEXT: symbol = "__nv_roundf"
tt.func public @every_type(%a: bf16, %b: f16, %c: f32, %d: f64) {
  %0 = math.roundeven %a : bf16
  %1 = math.roundeven %b : f16
  %2 = math.roundeven %c : f32
  %3 = math.roundeven %d : f64
  %4 = tt.extern_elementwise %c {libname = "", libpath = "", pure = true, symbol = "__triton_hip_rint"} : (f32) -> f32
  %5 = tt.extern_elementwise %d {libname = "", libpath = "", pure = true, symbol = "__nv_nearbyint"} : (f64) -> f64
  %6 = tt.extern_elementwise %c {libname = "", libpath = "", pure = true, symbol = "__nv_roundf"} : (f32) -> f32
  tt.return
}

// A conversion to a type that Triton does not have is left as it is.
// CHECK-LABEL: @other_types
// CHECK-NEXT: symbol = "[[F32]]"
// CHECK-NEXT: arith.fptosi {{.*}} to i4
// CHECK-NEXT: math.roundeven {{.*}} : f128
tt.func public @other_types(%a: f32, %b: f128) {
  %0 = math.roundeven %a : f32
  %1 = arith.fptosi %0 : f32 to i4
  %2 = math.roundeven %b : f128
  tt.return
}
