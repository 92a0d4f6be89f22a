// RUN: opt-fuse --target=h100 --legalize-bf16-div %s -o %t
// RUN: filecheck %s --check-prefixes=CHECK,NVIDIA < %t
// RUN: opt-fuse --legalize-bf16-div %t | diff %t -
// RUN: opt-fuse --target=mi300x --legalize-bf16-div %s | filecheck %s --check-prefixes=CHECK,AMD
// RUN: opt-fuse --legalize-bf16-div=inline-asm=false %s | not grep inline_asm
// One guarded reciprocal for each row, outside the loop, serves both divisions inside it.

// CHECK-LABEL: @rows
// CHECK: arith.cmpf ogt
// CHECK: arith.cmpf olt
// NVIDIA: arith.divf {{.*}} : tensor<4xf32>
// NVIDIA: math.fma
// NVIDIA-NEXT: math.fma
// AMD: tt.precise_divf {{.*}} : tensor<4xf32>
// CHECK-NOT: divf
// CHECK: scf.for
// CHECK-NOT: divf
// NVIDIA: arith.mulf {{.*}} : tensor<4x64xbf16>
// NVIDIA-NEXT: tt.elementwise_inline_asm "{{.*}}shl.b32
// AMD: arith.mulf {{.*}} : tensor<4x64xf32>
// CHECK-NEXT: arith.mulf {{.*}} : tensor<4x64xf32>
// CHECK-NEXT: arith.truncf
// CHECK-NOT: divf
tt.func public @rows(%x: tensor<4x64x!tt.ptr<bf16>>, %scales: tensor<4x!tt.ptr<bf16>>, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %scale = tt.load %scales : tensor<4x!tt.ptr<bf16>>
  scf.for %i = %c0 to %n step %c1 : i32 {
    %tile = tt.load %x : tensor<4x64x!tt.ptr<bf16>>
    %column = tt.expand_dims %scale {axis = 1 : i32} : tensor<4xbf16> -> tensor<4x1xbf16>
    %divisor = tt.broadcast %column : tensor<4x1xbf16> -> tensor<4x64xbf16>
    %once = arith.divf %tile, %divisor : tensor<4x64xbf16>
    %a = arith.extf %once : tensor<4x64xbf16> to tensor<4x64xf32>
    %b = arith.extf %divisor : tensor<4x64xbf16> to tensor<4x64xf32>
    %q = arith.divf %a, %b : tensor<4x64xf32>
    %twice = arith.truncf %q : tensor<4x64xf32> to tensor<4x64xbf16>
    tt.store %x, %twice : tensor<4x64x!tt.ptr<bf16>>
  }
  tt.return
}

// CHECK-LABEL: @constant
// CHECK: %[[RECIPROCAL:.*]] = arith.constant 0.00787401571 : f32
// CHECK-NEXT: arith.mulf %{{.*}}, %[[RECIPROCAL]]
// CHECK-NOT: divf
tt.func public @constant(%amax: bf16, %out: !tt.ptr<bf16>) {
  %limit = arith.constant 127.0 : f32
  %a = arith.extf %amax : bf16 to f32
  %q = arith.divf %a, %limit : f32
  %r = arith.truncf %q : f32 to bf16
  tt.store %out, %r : !tt.ptr<bf16>
  tt.return
}
