// RUN: opt-fuse --target=h100 --legalize-bf16-div %s | filecheck %s --check-prefixes=CHECK,NVIDIA
// RUN: opt-fuse --target=mi300x --legalize-bf16-div %s | filecheck %s --check-prefixes=CHECK,AMD
// With a divisor for each lane, the division is in f32. Where that is approximate, two
// multiplications put subnormal ties back.

// CHECK-LABEL: @native
// CHECK: %[[QUOTIENT:.*]] = arith.divf {{.*}} : f32
// NVIDIA: %[[SIXTEENTH:.*]] = arith.constant 6.250000e-02 : f32
// NVIDIA-NEXT: %[[DOWN:.*]] = arith.mulf %[[QUOTIENT]], %[[SIXTEENTH]]
// NVIDIA-NEXT: %[[SIXTEEN:.*]] = arith.constant 1.600000e+01 : f32
// NVIDIA-NEXT: %[[UP:.*]] = arith.mulf %[[DOWN]], %[[SIXTEEN]]
// NVIDIA-NEXT: arith.truncf %[[UP]] : f32 to bf16
// AMD-NEXT: arith.truncf %[[QUOTIENT]] : f32 to bf16
tt.func public @native(%x: bf16, %y: bf16, %out: !tt.ptr<bf16>) {
  %q = arith.divf %x, %y : bf16
  tt.store %out, %q : !tt.ptr<bf16>
  tt.return
}

// CHECK-LABEL: @from_the_front_end
// CHECK: arith.divf
// NVIDIA-COUNT-2: arith.mulf
// CHECK-NEXT: arith.truncf
tt.func public @from_the_front_end(%x: bf16, %y: bf16, %out: !tt.ptr<bf16>) {
  %a = arith.extf %x : bf16 to f32
  %b = arith.extf %y : bf16 to f32
  %q = arith.divf %a, %b : f32
  %r = arith.truncf %q : f32 to bf16
  tt.store %out, %r : !tt.ptr<bf16>
  tt.return
}

// CHECK-LABEL: @already_exact
// CHECK: tt.precise_divf
// CHECK-NEXT: arith.truncf
tt.func public @already_exact(%x: bf16, %y: bf16, %out: !tt.ptr<bf16>) {
  %a = arith.extf %x : bf16 to f32
  %b = arith.extf %y : bf16 to f32
  %q = tt.precise_divf %a, %b : f32
  %r = arith.truncf %q : f32 to bf16
  tt.store %out, %r : !tt.ptr<bf16>
  tt.return
}
