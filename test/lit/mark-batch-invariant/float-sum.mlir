// RUN: opt-fuse --batch-invariant --fusion=always --remarks=missed --verify-diagnostics %s | filecheck %s
// RUN: opt-fuse --batch-invariant --cse %s | opt-fuse --fusion=always | filecheck %s
// RUN: opt-fuse --batch-invariant --pass-pipeline=raise-kernels %s | opt-fuse --fusion=always | filecheck %s
// RUN: opt-fuse --fusion=always %s | filecheck %s --check-prefix=DEFAULT

// The exact launches merge, and the sum keeps its author's order.
// CHECK: module attributes {fuse.batch_invariant,
// CHECK: "fuse.launch"{{.*}}kernel = @fused_double
// CHECK: "fuse.launch"{{.*}}kernel = @total
// CHECK-NOT: "fuse.launch"

// DEFAULT: "fuse.launch"{{.*}}kernel = @fused_double_total
// DEFAULT-NOT: "fuse.launch"
tt.func public @double(%x: !tt.ptr<f32>, %y: !tt.ptr<f32>) {
  %i = tt.make_range {start = 0 : i32, end = 64 : i32} : tensor<64xi32>
  %xs = tt.splat %x : !tt.ptr<f32> -> tensor<64x!tt.ptr<f32>>
  %xi = tt.addptr %xs, %i : tensor<64x!tt.ptr<f32>>, tensor<64xi32>
  %v = tt.load %xi : tensor<64x!tt.ptr<f32>>
  %twice = arith.addf %v, %v : tensor<64xf32>
  %ys = tt.splat %y : !tt.ptr<f32> -> tensor<64x!tt.ptr<f32>>
  %yi = tt.addptr %ys, %i : tensor<64x!tt.ptr<f32>>, tensor<64xi32>
  tt.store %yi, %twice : tensor<64x!tt.ptr<f32>>
  tt.return
}
tt.func public @total(%x: !tt.ptr<f32>, %y: !tt.ptr<f32>) {
  %i = tt.make_range {start = 0 : i32, end = 64 : i32} : tensor<64xi32>
  %xs = tt.splat %x : !tt.ptr<f32> -> tensor<64x!tt.ptr<f32>>
  %xi = tt.addptr %xs, %i : tensor<64x!tt.ptr<f32>>, tensor<64xi32>
  %v = tt.load %xi : tensor<64x!tt.ptr<f32>>
  %sum = "tt.reduce"(%v) <{axis = 0 : i32}> ({
  ^bb0(%a: f32, %b: f32):
    %c = arith.addf %a, %b : f32
    tt.reduce.return %c : f32
  }) : (tensor<64xf32>) -> f32
  tt.store %y, %sum : !tt.ptr<f32>
  tt.return
}
func.func @main(%x: memref<64xf32>) -> memref<1xf32> {
  %a = memref.alloc() : memref<64xf32>
  "fuse.launch"(%x, %a) {kernel = @double, grid = array<i32: 1, 1, 1>} : (memref<64xf32>, memref<64xf32>) -> ()
  %b = memref.alloc() : memref<64xf32>
  "fuse.launch"(%a, %b) {kernel = @double, grid = array<i32: 1, 1, 1>} : (memref<64xf32>, memref<64xf32>) -> ()
  %y = memref.alloc() : memref<1xf32>
  // expected-remark @below {{@total runs as it was: the program is batch-invariant, and it holds a sum of 64 terms}}
  "fuse.launch"(%b, %y) {kernel = @total, grid = array<i32: 1, 1, 1>} : (memref<64xf32>, memref<1xf32>) -> ()
  return %y : memref<1xf32>
}
