module attributes {fuse.format = 1 : i32, fuse.target = "h100"} {
  tt.func public @quantize_kernel(%arg0: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg1: !tt.ptr<i8> {tt.divisibility = 16 : i32}, %arg2: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg3: i32 {tt.divisibility = 16 : i32}, %arg4: i32 {tt.divisibility = 16 : i32}) attributes {noinline = false} {
    %cst = arith.constant dense<0.000000e+00> : tensor<2048xf32>
    %cst_0 = arith.constant 0.000000e+00 : f32
    %cst_1 = arith.constant dense<0.000000e+00> : tensor<2048xbf16>
    %c2048_i32 = arith.constant 2048 : i32
    %c0_i32 = arith.constant 0 : i32
    %cst_2 = arith.constant dense<1.270000e+02> : tensor<2048xf32>
    %cst_3 = arith.constant dense<-1.270000e+02> : tensor<2048xf32>
    %cst_4 = arith.constant 1.000000e+00 : bf16
    %cst_5 = arith.constant 1.270000e+02 : f32
    %0 = tt.get_program_id x : i32
    %1 = arith.extsi %0 : i32 to i64
    %2 = arith.extsi %arg4 : i32 to i64
    %3 = arith.muli %1, %2 : i64
    %4 = tt.addptr %arg0, %3 : !tt.ptr<bf16>, i64
    %5 = arith.extsi %arg3 : i32 to i64
    %6 = arith.muli %1, %5 : i64
    %7 = tt.addptr %arg1, %6 : !tt.ptr<i8>, i64
    %8 = scf.for %arg5 = %c0_i32 to %arg3 step %c2048_i32 iter_args(%arg6 = %cst) -> (tensor<2048xf32>)  : i32 {
      %16 = tt.make_range {end = 2048 : i32, start = 0 : i32} : tensor<2048xi32>
      %17 = tt.splat %arg5 : i32 -> tensor<2048xi32>
      %18 = arith.addi %17, %16 : tensor<2048xi32>
      %19 = tt.splat %arg3 : i32 -> tensor<2048xi32>
      %20 = arith.cmpi slt, %18, %19 : tensor<2048xi32>
      %21 = tt.splat %4 : !tt.ptr<bf16> -> tensor<2048x!tt.ptr<bf16>>
      %22 = tt.addptr %21, %18 : tensor<2048x!tt.ptr<bf16>>, tensor<2048xi32>
      %23 = tt.load %22, %20, %cst_1 : tensor<2048x!tt.ptr<bf16>> loc("kernels/w8a8.py":27:20)
      %24 = arith.extf %23 : tensor<2048xbf16> to tensor<2048xf32>
      %25 = math.absf %24 : tensor<2048xf32>
      %26 = arith.maxnumf %arg6, %25 : tensor<2048xf32>
      scf.yield %26 : tensor<2048xf32>
    } loc("kernels/w8a8.py":25:29)
    %9 = "tt.reduce"(%8) <{axis = 0 : i32}> ({
    ^bb0(%arg5: f32, %arg6: f32):
      %16 = arith.maxnumf %arg5, %arg6 : f32
      tt.reduce.return %16 : f32
    }) : (tensor<2048xf32>) -> f32 loc("kernels/w8a8.py":29:29)
    %10 = arith.divf %9, %cst_5 : f32 loc("kernels/w8a8.py":29:34)
    %11 = arith.truncf %10 : f32 to bf16
    %12 = arith.extf %11 : bf16 to f32
    %13 = arith.cmpf oeq, %12, %cst_0 : f32
    %14 = arith.select %13, %cst_4, %11 : bf16
    %15 = tt.addptr %arg2, %1 : !tt.ptr<bf16>, i64
    tt.store %15, %14 : !tt.ptr<bf16> loc("kernels/w8a8.py":31:30)
    scf.for %arg5 = %c0_i32 to %arg3 step %c2048_i32  : i32 {
      %16 = tt.make_range {end = 2048 : i32, start = 0 : i32} : tensor<2048xi32>
      %17 = tt.splat %arg5 : i32 -> tensor<2048xi32>
      %18 = arith.addi %17, %16 : tensor<2048xi32>
      %19 = tt.splat %arg3 : i32 -> tensor<2048xi32>
      %20 = arith.cmpi slt, %18, %19 : tensor<2048xi32>
      %21 = tt.splat %4 : !tt.ptr<bf16> -> tensor<2048x!tt.ptr<bf16>>
      %22 = tt.addptr %21, %18 : tensor<2048x!tt.ptr<bf16>>, tensor<2048xi32>
      %23 = tt.load %22, %20, %cst_1 : tensor<2048x!tt.ptr<bf16>> loc("kernels/w8a8.py":35:20)
      %24 = arith.extf %23 : tensor<2048xbf16> to tensor<2048xf32>
      %25 = arith.extf %14 : bf16 to f32
      %26 = tt.splat %25 : f32 -> tensor<2048xf32>
      %27 = arith.divf %24, %26 : tensor<2048xf32> loc("kernels/w8a8.py":36:24)
      %28 = arith.truncf %27 : tensor<2048xf32> to tensor<2048xbf16>
      %29 = arith.extf %28 : tensor<2048xbf16> to tensor<2048xf32>
      %30 = tt.extern_elementwise %29 {libname = "", libpath = "", pure = true, symbol = "__nv_nearbyintf"} : (tensor<2048xf32>) -> tensor<2048xf32> loc("kernels/w8a8.py":38:35)
      %31 = arith.maxnumf %30, %cst_3 : tensor<2048xf32>
      %32 = arith.minnumf %31, %cst_2 : tensor<2048xf32>
      %33 = tt.splat %7 : !tt.ptr<i8> -> tensor<2048x!tt.ptr<i8>>
      %34 = tt.addptr %33, %18 : tensor<2048x!tt.ptr<i8>>, tensor<2048xi32>
      %35 = arith.fptosi %32 : tensor<2048xf32> to tensor<2048xi8>
      tt.store %34, %35, %20 : tensor<2048x!tt.ptr<i8>> loc("kernels/w8a8.py":40:28)
    } loc("kernels/w8a8.py":33:29)
    tt.return
  } loc("kernels/w8a8.py":18:0)
  tt.func public @matmul_kernel(%arg0: !tt.ptr<i8> {tt.divisibility = 16 : i32}, %arg1: !tt.ptr<i8> {tt.divisibility = 16 : i32}, %arg2: !tt.ptr<i32> {tt.divisibility = 16 : i32}, %arg3: i32 {tt.divisibility = 16 : i32}, %arg4: i32 {tt.divisibility = 16 : i32}, %arg5: i32 {tt.divisibility = 16 : i32}, %arg6: i32 {tt.divisibility = 16 : i32}) attributes {noinline = false} {
    %cst = arith.constant dense<0> : tensor<16x32xi32>
    %cst_0 = arith.constant dense<0> : tensor<256x32xi8>
    %cst_1 = arith.constant dense<0> : tensor<16x256xi8>
    %cst_2 = arith.constant dense<1> : tensor<16x1xi64>
    %c256_i32 = arith.constant 256 : i32
    %c0_i32 = arith.constant 0 : i32
    %cst_3 = arith.constant dense<256> : tensor<256x32xi32>
    %cst_4 = arith.constant dense<256> : tensor<16x256xi32>
    %c32_i64 = arith.constant 32 : i64
    %c16_i64 = arith.constant 16 : i64
    %c1_i32 = arith.constant 1 : i32
    %c8_i32 = arith.constant 8 : i32
    %c32_i32 = arith.constant 32 : i32
    %c31_i32 = arith.constant 31 : i32
    %0 = arith.addi %arg3, %c31_i32 : i32
    %1 = arith.divsi %0, %c32_i32 : i32
    %2 = arith.muli %1, %c8_i32 : i32
    %3 = tt.get_program_id x : i32
    %4 = arith.divsi %3, %2 : i32
    %5 = arith.muli %4, %c8_i32 : i32
    %6 = arith.subi %c1_i32, %5 : i32
    %7 = arith.minsi %6, %c8_i32 : i32
    %8 = arith.remsi %3, %2 : i32
    %9 = arith.remsi %8, %7 : i32
    %10 = arith.addi %5, %9 : i32
    %11 = arith.extsi %10 : i32 to i64
    %12 = arith.muli %11, %c16_i64 : i64
    %13 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %14 = arith.extsi %13 : tensor<16xi32> to tensor<16xi64>
    %15 = tt.splat %12 : i64 -> tensor<16xi64>
    %16 = arith.addi %15, %14 : tensor<16xi64>
    %17 = arith.divsi %8, %7 : i32
    %18 = arith.extsi %17 : i32 to i64
    %19 = arith.muli %18, %c32_i64 : i64
    %20 = tt.make_range {end = 32 : i32, start = 0 : i32} : tensor<32xi32>
    %21 = arith.extsi %20 : tensor<32xi32> to tensor<32xi64>
    %22 = tt.splat %19 : i64 -> tensor<32xi64>
    %23 = arith.addi %22, %21 : tensor<32xi64>
    %24 = tt.make_range {end = 256 : i32, start = 0 : i32} : tensor<256xi32>
    %25 = tt.expand_dims %16 {axis = 1 : i32} : tensor<16xi64> -> tensor<16x1xi64>
    %26 = arith.extsi %arg5 : i32 to i64
    %27 = tt.splat %26 : i64 -> tensor<16x1xi64>
    %28 = arith.muli %25, %27 : tensor<16x1xi64>
    %29 = tt.splat %arg0 : !tt.ptr<i8> -> tensor<16x1x!tt.ptr<i8>>
    %30 = tt.addptr %29, %28 : tensor<16x1x!tt.ptr<i8>>, tensor<16x1xi64>
    %31 = tt.expand_dims %24 {axis = 0 : i32} : tensor<256xi32> -> tensor<1x256xi32>
    %32 = tt.broadcast %30 : tensor<16x1x!tt.ptr<i8>> -> tensor<16x256x!tt.ptr<i8>>
    %33 = tt.broadcast %31 : tensor<1x256xi32> -> tensor<16x256xi32>
    %34 = tt.addptr %32, %33 : tensor<16x256x!tt.ptr<i8>>, tensor<16x256xi32>
    %35 = tt.expand_dims %23 {axis = 0 : i32} : tensor<32xi64> -> tensor<1x32xi64>
    %36 = arith.extsi %arg6 : i32 to i64
    %37 = tt.splat %36 : i64 -> tensor<1x32xi64>
    %38 = arith.muli %35, %37 : tensor<1x32xi64>
    %39 = tt.splat %arg1 : !tt.ptr<i8> -> tensor<1x32x!tt.ptr<i8>>
    %40 = tt.addptr %39, %38 : tensor<1x32x!tt.ptr<i8>>, tensor<1x32xi64>
    %41 = tt.expand_dims %24 {axis = 1 : i32} : tensor<256xi32> -> tensor<256x1xi32>
    %42 = tt.broadcast %40 : tensor<1x32x!tt.ptr<i8>> -> tensor<256x32x!tt.ptr<i8>>
    %43 = tt.broadcast %41 : tensor<256x1xi32> -> tensor<256x32xi32>
    %44 = tt.addptr %42, %43 : tensor<256x32x!tt.ptr<i8>>, tensor<256x32xi32>
    %45:3 = scf.for %arg7 = %c0_i32 to %arg4 step %c256_i32 iter_args(%arg8 = %34, %arg9 = %44, %arg10 = %cst) -> (tensor<16x256x!tt.ptr<i8>>, tensor<256x32x!tt.ptr<i8>>, tensor<16x32xi32>)  : i32 {
      %60 = arith.cmpi slt, %25, %cst_2 : tensor<16x1xi64>
      %61 = arith.subi %arg4, %arg7 : i32
      %62 = tt.splat %61 : i32 -> tensor<1x256xi32>
      %63 = arith.cmpi slt, %31, %62 : tensor<1x256xi32>
      %64 = tt.broadcast %60 : tensor<16x1xi1> -> tensor<16x256xi1>
      %65 = tt.broadcast %63 : tensor<1x256xi1> -> tensor<16x256xi1>
      %66 = arith.andi %64, %65 : tensor<16x256xi1>
      %67 = tt.load %arg8, %66, %cst_1 : tensor<16x256x!tt.ptr<i8>> loc("kernels/w8a8.py":73:20)
      %68 = arith.extsi %arg3 : i32 to i64
      %69 = tt.splat %68 : i64 -> tensor<1x32xi64>
      %70 = arith.cmpi slt, %35, %69 : tensor<1x32xi64>
      %71 = tt.splat %61 : i32 -> tensor<256x1xi32>
      %72 = arith.cmpi slt, %41, %71 : tensor<256x1xi32>
      %73 = tt.broadcast %70 : tensor<1x32xi1> -> tensor<256x32xi1>
      %74 = tt.broadcast %72 : tensor<256x1xi1> -> tensor<256x32xi1>
      %75 = arith.andi %73, %74 : tensor<256x32xi1>
      %76 = tt.load %arg9, %75, %cst_0 : tensor<256x32x!tt.ptr<i8>> loc("kernels/w8a8.py":74:20)
      %77 = tt.dot %67, %76, %arg10, inputPrecision = tf32 : tensor<16x256xi8> * tensor<256x32xi8> -> tensor<16x32xi32> loc("kernels/w8a8.py":75:29)
      %78 = tt.addptr %arg8, %cst_4 : tensor<16x256x!tt.ptr<i8>>, tensor<16x256xi32>
      %79 = tt.addptr %arg9, %cst_3 : tensor<256x32x!tt.ptr<i8>>, tensor<256x32xi32>
      scf.yield %78, %79, %77 : tensor<16x256x!tt.ptr<i8>>, tensor<256x32x!tt.ptr<i8>>, tensor<16x32xi32>
    } loc("kernels/w8a8.py":72:29)
    %46 = arith.cmpi slt, %25, %cst_2 : tensor<16x1xi64>
    %47 = arith.extsi %arg3 : i32 to i64
    %48 = tt.splat %47 : i64 -> tensor<1x32xi64>
    %49 = arith.cmpi slt, %35, %48 : tensor<1x32xi64>
    %50 = tt.broadcast %46 : tensor<16x1xi1> -> tensor<16x32xi1>
    %51 = tt.broadcast %49 : tensor<1x32xi1> -> tensor<16x32xi1>
    %52 = arith.andi %50, %51 : tensor<16x32xi1>
    %53 = tt.splat %47 : i64 -> tensor<16x1xi64>
    %54 = arith.muli %25, %53 : tensor<16x1xi64>
    %55 = tt.splat %arg2 : !tt.ptr<i32> -> tensor<16x1x!tt.ptr<i32>>
    %56 = tt.addptr %55, %54 : tensor<16x1x!tt.ptr<i32>>, tensor<16x1xi64>
    %57 = tt.broadcast %56 : tensor<16x1x!tt.ptr<i32>> -> tensor<16x32x!tt.ptr<i32>>
    %58 = tt.broadcast %35 : tensor<1x32xi64> -> tensor<16x32xi64>
    %59 = tt.addptr %57, %58 : tensor<16x32x!tt.ptr<i32>>, tensor<16x32xi64>
    tt.store %59, %45#2, %52 : tensor<16x32x!tt.ptr<i32>> loc("kernels/w8a8.py":78:50)
    tt.return
  } loc("kernels/w8a8.py":44:0)
  tt.func public @dequantize_kernel(%arg0: !tt.ptr<i32> {tt.divisibility = 16 : i32}, %arg1: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg2: !tt.ptr<f32> {tt.divisibility = 16 : i32}, %arg3: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg4: i32 {tt.divisibility = 16 : i32}) attributes {noinline = false} {
    %cst = arith.constant dense<0.000000e+00> : tensor<1024xf32>
    %cst_0 = arith.constant dense<0> : tensor<1024xi32>
    %c1024_i32 = arith.constant 1024 : i32
    %0 = tt.get_program_id x : i32
    %1 = arith.extsi %0 : i32 to i64
    %2 = tt.get_program_id y : i32
    %3 = arith.muli %2, %c1024_i32 : i32
    %4 = tt.make_range {end = 1024 : i32, start = 0 : i32} : tensor<1024xi32>
    %5 = tt.splat %3 : i32 -> tensor<1024xi32>
    %6 = arith.addi %5, %4 : tensor<1024xi32>
    %7 = tt.splat %arg4 : i32 -> tensor<1024xi32>
    %8 = arith.cmpi slt, %6, %7 : tensor<1024xi32>
    %9 = arith.extsi %arg4 : i32 to i64
    %10 = arith.muli %1, %9 : i64
    %11 = tt.addptr %arg0, %10 : !tt.ptr<i32>, i64
    %12 = tt.splat %11 : !tt.ptr<i32> -> tensor<1024x!tt.ptr<i32>>
    %13 = tt.addptr %12, %6 : tensor<1024x!tt.ptr<i32>>, tensor<1024xi32>
    %14 = tt.load %13, %8, %cst_0 : tensor<1024x!tt.ptr<i32>> loc("kernels/w8a8.py":85:22)
    %15 = tt.addptr %arg1, %1 : !tt.ptr<bf16>, i64
    %16 = tt.load %15 : !tt.ptr<bf16> loc("kernels/w8a8.py":86:22)
    %17 = tt.splat %arg2 : !tt.ptr<f32> -> tensor<1024x!tt.ptr<f32>>
    %18 = tt.addptr %17, %6 : tensor<1024x!tt.ptr<f32>>, tensor<1024xi32>
    %19 = tt.load %18, %8, %cst : tensor<1024x!tt.ptr<f32>> loc("kernels/w8a8.py":87:22)
    %20 = arith.sitofp %14 : tensor<1024xi32> to tensor<1024xf32>
    %21 = arith.extf %16 : bf16 to f32
    %22 = tt.splat %21 : f32 -> tensor<1024xf32>
    %23 = arith.mulf %20, %22 : tensor<1024xf32>
    %24 = arith.mulf %23, %19 : tensor<1024xf32>
    %25 = tt.addptr %arg3, %10 : !tt.ptr<bf16>, i64
    %26 = tt.splat %25 : !tt.ptr<bf16> -> tensor<1024x!tt.ptr<bf16>>
    %27 = tt.addptr %26, %6 : tensor<1024x!tt.ptr<bf16>>, tensor<1024xi32>
    %28 = arith.truncf %24 : tensor<1024xf32> to tensor<1024xbf16>
    tt.store %27, %28, %8 : tensor<1024x!tt.ptr<bf16>> loc("kernels/w8a8.py":91:34)
    tt.return
  } loc("kernels/w8a8.py":82:0)
  func.func @main(%arg0: memref<1x4096xbf16>, %arg1: memref<4096x4096xi8>, %arg2: memref<4096xf32>) -> memref<1x4096xbf16> {
    %alloc = memref.alloc() : memref<1x4096xi8>
    %alloc_0 = memref.alloc() : memref<1xbf16>
    %c4096_i32 = arith.constant 4096 : i32
    "fuse.launch"(%arg0, %alloc, %alloc_0, %c4096_i32, %c4096_i32) {grid = array<i32: 1, 1, 1>, kernel = @quantize_kernel, num_stages = 3 : i32, num_warps = 4 : i32} : (memref<1x4096xbf16>, memref<1x4096xi8>, memref<1xbf16>, i32, i32) -> () loc("kernels/w8a8.py":102:0)
    %alloc_1 = memref.alloc() : memref<1x4096xi32>
    "fuse.launch"(%alloc, %arg1, %alloc_1, %c4096_i32, %c4096_i32, %c4096_i32, %c4096_i32) {grid = array<i32: 128, 1, 1>, kernel = @matmul_kernel, num_stages = 3 : i32, num_warps = 4 : i32} : (memref<1x4096xi8>, memref<4096x4096xi8>, memref<1x4096xi32>, i32, i32, i32, i32) -> () loc("kernels/w8a8.py":116:0)
    %alloc_2 = memref.alloc() : memref<1x4096xbf16>
    "fuse.launch"(%alloc_1, %alloc_0, %arg2, %alloc_2, %c4096_i32) {grid = array<i32: 1, 4, 1>, kernel = @dequantize_kernel, num_stages = 3 : i32, num_warps = 4 : i32} : (memref<1x4096xi32>, memref<1xbf16>, memref<4096xf32>, memref<1x4096xbf16>, i32) -> () loc("kernels/w8a8.py":134:0)
    return %alloc_2 : memref<1x4096xbf16>
  }
}
