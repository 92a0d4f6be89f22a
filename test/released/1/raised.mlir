module attributes {fuse.format = 1 : i32, fuse.target = "h100"} {
  tt.func public @quantize_kernel(%arg0: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg1: !tt.ptr<i8> {tt.divisibility = 16 : i32}, %arg2: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg3: i32 {tt.divisibility = 16 : i32}, %arg4: i32 {tt.divisibility = 16 : i32}) attributes {noinline = false} {
    %cst = arith.constant dense<0.000000e+00> : tensor<256xf32>
    %cst_0 = arith.constant 0.000000e+00 : f32
    %cst_1 = arith.constant dense<0.000000e+00> : tensor<256xbf16>
    %c256_i32 = arith.constant 256 : i32
    %c0_i32 = arith.constant 0 : i32
    %cst_2 = arith.constant dense<1.270000e+02> : tensor<256xf32>
    %cst_3 = arith.constant dense<-1.270000e+02> : tensor<256xf32>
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
    %8 = scf.for %arg5 = %c0_i32 to %arg3 step %c256_i32 iter_args(%arg6 = %cst) -> (tensor<256xf32>)  : i32 {
      %16 = tt.make_range {end = 256 : i32, start = 0 : i32} : tensor<256xi32>
      %17 = tt.splat %arg5 : i32 -> tensor<256xi32>
      %18 = arith.addi %17, %16 : tensor<256xi32>
      %19 = tt.splat %arg3 : i32 -> tensor<256xi32>
      %20 = arith.cmpi slt, %18, %19 : tensor<256xi32>
      %21 = tt.splat %4 : !tt.ptr<bf16> -> tensor<256x!tt.ptr<bf16>>
      %22 = tt.addptr %21, %18 : tensor<256x!tt.ptr<bf16>>, tensor<256xi32>
      %23 = tt.load %22, %20, %cst_1 : tensor<256x!tt.ptr<bf16>> loc("w8a8.py":27:20)
      %24 = arith.extf %23 : tensor<256xbf16> to tensor<256xf32>
      %25 = math.absf %24 : tensor<256xf32>
      %26 = arith.maxnumf %arg6, %25 : tensor<256xf32>
      scf.yield %26 : tensor<256xf32>
    } loc("w8a8.py":25:29)
    %9 = "tt.reduce"(%8) <{axis = 0 : i32}> ({
    ^bb0(%arg5: f32, %arg6: f32):
      %16 = arith.maxnumf %arg5, %arg6 : f32
      tt.reduce.return %16 : f32
    }) : (tensor<256xf32>) -> f32 loc("w8a8.py":29:29)
    %10 = arith.divf %9, %cst_5 : f32 loc("w8a8.py":29:34)
    %11 = arith.truncf %10 : f32 to bf16
    %12 = arith.extf %11 : bf16 to f32
    %13 = arith.cmpf oeq, %12, %cst_0 : f32
    %14 = arith.select %13, %cst_4, %11 : bf16
    %15 = tt.addptr %arg2, %1 : !tt.ptr<bf16>, i64
    tt.store %15, %14 : !tt.ptr<bf16> loc("w8a8.py":31:30)
    scf.for %arg5 = %c0_i32 to %arg3 step %c256_i32  : i32 {
      %16 = tt.make_range {end = 256 : i32, start = 0 : i32} : tensor<256xi32>
      %17 = tt.splat %arg5 : i32 -> tensor<256xi32>
      %18 = arith.addi %17, %16 : tensor<256xi32>
      %19 = tt.splat %arg3 : i32 -> tensor<256xi32>
      %20 = arith.cmpi slt, %18, %19 : tensor<256xi32>
      %21 = tt.splat %4 : !tt.ptr<bf16> -> tensor<256x!tt.ptr<bf16>>
      %22 = tt.addptr %21, %18 : tensor<256x!tt.ptr<bf16>>, tensor<256xi32>
      %23 = tt.load %22, %20, %cst_1 : tensor<256x!tt.ptr<bf16>> loc("w8a8.py":35:20)
      %24 = arith.extf %23 : tensor<256xbf16> to tensor<256xf32>
      %25 = arith.extf %14 : bf16 to f32
      %26 = tt.splat %25 : f32 -> tensor<256xf32>
      %27 = arith.divf %24, %26 : tensor<256xf32> loc("w8a8.py":36:24)
      %28 = arith.truncf %27 : tensor<256xf32> to tensor<256xbf16>
      %29 = arith.extf %28 : tensor<256xbf16> to tensor<256xf32>
      %30 = tt.extern_elementwise %29 {libname = "", libpath = "", pure = true, symbol = "__nv_nearbyintf"} : (tensor<256xf32>) -> tensor<256xf32> loc("w8a8.py":38:35)
      %31 = arith.maxnumf %30, %cst_3 : tensor<256xf32>
      %32 = arith.minnumf %31, %cst_2 : tensor<256xf32>
      %33 = tt.splat %7 : !tt.ptr<i8> -> tensor<256x!tt.ptr<i8>>
      %34 = tt.addptr %33, %18 : tensor<256x!tt.ptr<i8>>, tensor<256xi32>
      %35 = arith.fptosi %32 : tensor<256xf32> to tensor<256xi8>
      tt.store %34, %35, %20 : tensor<256x!tt.ptr<i8>> loc("w8a8.py":40:28)
    } loc("w8a8.py":33:29)
    tt.return
  } loc("w8a8.py":18:0)
  tt.func public @matmul_kernel(%arg0: !tt.ptr<i8> {tt.divisibility = 16 : i32}, %arg1: !tt.ptr<i8> {tt.divisibility = 16 : i32}, %arg2: !tt.ptr<i32> {tt.divisibility = 16 : i32}, %arg3: i32, %arg4: i32 {tt.divisibility = 16 : i32}, %arg5: i32 {tt.divisibility = 16 : i32}, %arg6: i32 {tt.divisibility = 16 : i32}, %arg7: i32 {tt.divisibility = 16 : i32}) attributes {noinline = false} {
    %cst = arith.constant dense<0> : tensor<16x32xi32>
    %c15_i32 = arith.constant 15 : i32
    %c16_i32 = arith.constant 16 : i32
    %cst_0 = arith.constant dense<0> : tensor<256x32xi8>
    %cst_1 = arith.constant dense<0> : tensor<16x256xi8>
    %c256_i32 = arith.constant 256 : i32
    %c0_i32 = arith.constant 0 : i32
    %cst_2 = arith.constant dense<256> : tensor<256x32xi32>
    %cst_3 = arith.constant dense<256> : tensor<16x256xi32>
    %c32_i64 = arith.constant 32 : i64
    %c16_i64 = arith.constant 16 : i64
    %c8_i32 = arith.constant 8 : i32
    %c32_i32 = arith.constant 32 : i32
    %c31_i32 = arith.constant 31 : i32
    %0 = arith.addi %arg4, %c31_i32 : i32
    %1 = arith.divsi %0, %c32_i32 : i32
    %2 = arith.muli %1, %c8_i32 : i32
    %3 = tt.get_program_id x : i32
    %4 = arith.divsi %3, %2 : i32
    %5 = arith.muli %4, %c8_i32 : i32
    %6 = arith.addi %arg3, %c15_i32 : i32
    %7 = arith.divsi %6, %c16_i32 : i32
    %8 = arith.subi %7, %5 : i32
    %9 = arith.minsi %8, %c8_i32 : i32
    %10 = arith.remsi %3, %2 : i32
    %11 = arith.remsi %10, %9 : i32
    %12 = arith.addi %5, %11 : i32
    %13 = arith.extsi %12 : i32 to i64
    %14 = arith.muli %13, %c16_i64 : i64
    %15 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %16 = arith.extsi %15 : tensor<16xi32> to tensor<16xi64>
    %17 = tt.splat %14 : i64 -> tensor<16xi64>
    %18 = arith.addi %17, %16 : tensor<16xi64>
    %19 = arith.divsi %10, %9 : i32
    %20 = arith.extsi %19 : i32 to i64
    %21 = arith.muli %20, %c32_i64 : i64
    %22 = tt.make_range {end = 32 : i32, start = 0 : i32} : tensor<32xi32>
    %23 = arith.extsi %22 : tensor<32xi32> to tensor<32xi64>
    %24 = tt.splat %21 : i64 -> tensor<32xi64>
    %25 = arith.addi %24, %23 : tensor<32xi64>
    %26 = tt.make_range {end = 256 : i32, start = 0 : i32} : tensor<256xi32>
    %27 = tt.expand_dims %18 {axis = 1 : i32} : tensor<16xi64> -> tensor<16x1xi64>
    %28 = arith.extsi %arg6 : i32 to i64
    %29 = tt.splat %28 : i64 -> tensor<16x1xi64>
    %30 = arith.muli %27, %29 : tensor<16x1xi64>
    %31 = tt.splat %arg0 : !tt.ptr<i8> -> tensor<16x1x!tt.ptr<i8>>
    %32 = tt.addptr %31, %30 : tensor<16x1x!tt.ptr<i8>>, tensor<16x1xi64>
    %33 = tt.expand_dims %26 {axis = 0 : i32} : tensor<256xi32> -> tensor<1x256xi32>
    %34 = tt.broadcast %32 : tensor<16x1x!tt.ptr<i8>> -> tensor<16x256x!tt.ptr<i8>>
    %35 = tt.broadcast %33 : tensor<1x256xi32> -> tensor<16x256xi32>
    %36 = tt.addptr %34, %35 : tensor<16x256x!tt.ptr<i8>>, tensor<16x256xi32>
    %37 = tt.expand_dims %25 {axis = 0 : i32} : tensor<32xi64> -> tensor<1x32xi64>
    %38 = arith.extsi %arg7 : i32 to i64
    %39 = tt.splat %38 : i64 -> tensor<1x32xi64>
    %40 = arith.muli %37, %39 : tensor<1x32xi64>
    %41 = tt.splat %arg1 : !tt.ptr<i8> -> tensor<1x32x!tt.ptr<i8>>
    %42 = tt.addptr %41, %40 : tensor<1x32x!tt.ptr<i8>>, tensor<1x32xi64>
    %43 = tt.expand_dims %26 {axis = 1 : i32} : tensor<256xi32> -> tensor<256x1xi32>
    %44 = tt.broadcast %42 : tensor<1x32x!tt.ptr<i8>> -> tensor<256x32x!tt.ptr<i8>>
    %45 = tt.broadcast %43 : tensor<256x1xi32> -> tensor<256x32xi32>
    %46 = tt.addptr %44, %45 : tensor<256x32x!tt.ptr<i8>>, tensor<256x32xi32>
    %47:3 = scf.for %arg8 = %c0_i32 to %arg5 step %c256_i32 iter_args(%arg9 = %36, %arg10 = %46, %arg11 = %cst) -> (tensor<16x256x!tt.ptr<i8>>, tensor<256x32x!tt.ptr<i8>>, tensor<16x32xi32>)  : i32 {
      %64 = arith.extsi %arg3 : i32 to i64
      %65 = tt.splat %64 : i64 -> tensor<16x1xi64>
      %66 = arith.cmpi slt, %27, %65 : tensor<16x1xi64>
      %67 = arith.subi %arg5, %arg8 : i32
      %68 = tt.splat %67 : i32 -> tensor<1x256xi32>
      %69 = arith.cmpi slt, %33, %68 : tensor<1x256xi32>
      %70 = tt.broadcast %66 : tensor<16x1xi1> -> tensor<16x256xi1>
      %71 = tt.broadcast %69 : tensor<1x256xi1> -> tensor<16x256xi1>
      %72 = arith.andi %70, %71 : tensor<16x256xi1>
      %73 = tt.load %arg9, %72, %cst_1 : tensor<16x256x!tt.ptr<i8>> loc("w8a8.py":73:20)
      %74 = arith.extsi %arg4 : i32 to i64
      %75 = tt.splat %74 : i64 -> tensor<1x32xi64>
      %76 = arith.cmpi slt, %37, %75 : tensor<1x32xi64>
      %77 = tt.splat %67 : i32 -> tensor<256x1xi32>
      %78 = arith.cmpi slt, %43, %77 : tensor<256x1xi32>
      %79 = tt.broadcast %76 : tensor<1x32xi1> -> tensor<256x32xi1>
      %80 = tt.broadcast %78 : tensor<256x1xi1> -> tensor<256x32xi1>
      %81 = arith.andi %79, %80 : tensor<256x32xi1>
      %82 = tt.load %arg10, %81, %cst_0 : tensor<256x32x!tt.ptr<i8>> loc("w8a8.py":74:20)
      %83 = tt.dot %73, %82, %arg11, inputPrecision = tf32 : tensor<16x256xi8> * tensor<256x32xi8> -> tensor<16x32xi32> loc("w8a8.py":75:29)
      %84 = tt.addptr %arg9, %cst_3 : tensor<16x256x!tt.ptr<i8>>, tensor<16x256xi32>
      %85 = tt.addptr %arg10, %cst_2 : tensor<256x32x!tt.ptr<i8>>, tensor<256x32xi32>
      scf.yield %84, %85, %83 : tensor<16x256x!tt.ptr<i8>>, tensor<256x32x!tt.ptr<i8>>, tensor<16x32xi32>
    } loc("w8a8.py":72:29)
    %48 = arith.extsi %arg3 : i32 to i64
    %49 = tt.splat %48 : i64 -> tensor<16x1xi64>
    %50 = arith.cmpi slt, %27, %49 : tensor<16x1xi64>
    %51 = arith.extsi %arg4 : i32 to i64
    %52 = tt.splat %51 : i64 -> tensor<1x32xi64>
    %53 = arith.cmpi slt, %37, %52 : tensor<1x32xi64>
    %54 = tt.broadcast %50 : tensor<16x1xi1> -> tensor<16x32xi1>
    %55 = tt.broadcast %53 : tensor<1x32xi1> -> tensor<16x32xi1>
    %56 = arith.andi %54, %55 : tensor<16x32xi1>
    %57 = tt.splat %51 : i64 -> tensor<16x1xi64>
    %58 = arith.muli %27, %57 : tensor<16x1xi64>
    %59 = tt.splat %arg2 : !tt.ptr<i32> -> tensor<16x1x!tt.ptr<i32>>
    %60 = tt.addptr %59, %58 : tensor<16x1x!tt.ptr<i32>>, tensor<16x1xi64>
    %61 = tt.broadcast %60 : tensor<16x1x!tt.ptr<i32>> -> tensor<16x32x!tt.ptr<i32>>
    %62 = tt.broadcast %37 : tensor<1x32xi64> -> tensor<16x32xi64>
    %63 = tt.addptr %61, %62 : tensor<16x32x!tt.ptr<i32>>, tensor<16x32xi64>
    tt.store %63, %47#2, %56 : tensor<16x32x!tt.ptr<i32>> loc("w8a8.py":78:50)
    tt.return
  } loc("w8a8.py":44:0)
  tt.func public @dequantize_kernel(%arg0: !tt.ptr<i32> {tt.divisibility = 16 : i32}, %arg1: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg2: !tt.ptr<f32> {tt.divisibility = 16 : i32}, %arg3: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg4: i32 {tt.divisibility = 16 : i32}) attributes {noinline = false} {
    %cst = arith.constant dense<0.000000e+00> : tensor<32xf32>
    %cst_0 = arith.constant dense<0> : tensor<32xi32>
    %c32_i32 = arith.constant 32 : i32
    %0 = tt.get_program_id x : i32
    %1 = arith.extsi %0 : i32 to i64
    %2 = tt.get_program_id y : i32
    %3 = arith.muli %2, %c32_i32 : i32
    %4 = tt.make_range {end = 32 : i32, start = 0 : i32} : tensor<32xi32>
    %5 = tt.splat %3 : i32 -> tensor<32xi32>
    %6 = arith.addi %5, %4 : tensor<32xi32>
    %7 = tt.splat %arg4 : i32 -> tensor<32xi32>
    %8 = arith.cmpi slt, %6, %7 : tensor<32xi32>
    %9 = arith.extsi %arg4 : i32 to i64
    %10 = arith.muli %1, %9 : i64
    %11 = tt.addptr %arg0, %10 : !tt.ptr<i32>, i64
    %12 = tt.splat %11 : !tt.ptr<i32> -> tensor<32x!tt.ptr<i32>>
    %13 = tt.addptr %12, %6 : tensor<32x!tt.ptr<i32>>, tensor<32xi32>
    %14 = tt.load %13, %8, %cst_0 : tensor<32x!tt.ptr<i32>> loc("w8a8.py":85:22)
    %15 = tt.addptr %arg1, %1 : !tt.ptr<bf16>, i64
    %16 = tt.load %15 : !tt.ptr<bf16> loc("w8a8.py":86:22)
    %17 = tt.splat %arg2 : !tt.ptr<f32> -> tensor<32x!tt.ptr<f32>>
    %18 = tt.addptr %17, %6 : tensor<32x!tt.ptr<f32>>, tensor<32xi32>
    %19 = tt.load %18, %8, %cst : tensor<32x!tt.ptr<f32>> loc("w8a8.py":87:22)
    %20 = arith.sitofp %14 : tensor<32xi32> to tensor<32xf32>
    %21 = arith.extf %16 : bf16 to f32
    %22 = tt.splat %21 : f32 -> tensor<32xf32>
    %23 = arith.mulf %20, %22 : tensor<32xf32>
    %24 = arith.mulf %23, %19 : tensor<32xf32>
    %25 = tt.addptr %arg3, %10 : !tt.ptr<bf16>, i64
    %26 = tt.splat %25 : !tt.ptr<bf16> -> tensor<32x!tt.ptr<bf16>>
    %27 = tt.addptr %26, %6 : tensor<32x!tt.ptr<bf16>>, tensor<32xi32>
    %28 = arith.truncf %24 : tensor<32xf32> to tensor<32xbf16>
    tt.store %27, %28, %8 : tensor<32x!tt.ptr<bf16>> loc("w8a8.py":91:34)
    tt.return
  } loc("w8a8.py":82:0)
  func.func @main(%arg0: memref<3x256xbf16>, %arg1: memref<32x256xi8>, %arg2: memref<32xf32>) -> memref<3x32xbf16> {
    %alloc = memref.alloc() : memref<3x256xi8>
    %alloc_0 = memref.alloc() : memref<3xbf16>
    %c256_i32 = arith.constant 256 : i32
    "fuse.group"(%arg0, %alloc_0, %alloc, %arg0, %alloc, %alloc_0, %c256_i32, %c256_i32) ({
      %0 = "fuse.read"(%arg0) {offset = affine_map<(d0, d1) -> (d0 * 256 + d1)>} : (memref<3x256xbf16>) -> tensor<3x256xbf16>
      %1 = "fuse.map"(%0) ({
      ^bb0(%arg3: bf16):
        %9 = arith.extf %arg3 : bf16 to f32
        %10 = math.absf %9 : f32
        "fuse.yield"(%10) : (f32) -> ()
      }) : (tensor<3x256xbf16>) -> tensor<3x256xf32>
      %2 = "fuse.reduce"(%1) {combiner = "arith.maxnumf"} : (tensor<3x256xf32>) -> tensor<3xf32>
      %3 = "fuse.map"(%2) ({
      ^bb0(%arg3: f32):
        %cst = arith.constant 0.000000e+00 : f32
        %9 = arith.maxnumf %arg3, %cst : f32
        %cst_3 = arith.constant 1.270000e+02 : f32
        %10 = arith.divf %9, %cst_3 : f32
        %11 = arith.truncf %10 : f32 to bf16
        "fuse.yield"(%11) : (bf16) -> ()
      }) : (tensor<3xf32>) -> tensor<3xbf16>
      %4 = "fuse.map"(%3) ({
      ^bb0(%arg3: bf16):
        %9 = arith.extf %arg3 : bf16 to f32
        %cst = arith.constant 0.000000e+00 : f32
        %10 = arith.cmpf oeq, %9, %cst : f32
        %cst_3 = arith.constant 1.000000e+00 : bf16
        %11 = arith.select %10, %cst_3, %arg3 : bf16
        "fuse.yield"(%11) : (bf16) -> ()
      }) : (tensor<3xbf16>) -> tensor<3xbf16>
      "fuse.write"(%alloc_0, %4) {offset = affine_map<(d0) -> (d0)>} : (memref<3xbf16>, tensor<3xbf16>) -> ()
      %5 = "fuse.read"(%arg0) {offset = affine_map<(d0, d1) -> (d0 * 256 + d1)>} : (memref<3x256xbf16>) -> tensor<3x256xbf16>
      %6 = "fuse.map"(%4) ({
      ^bb0(%arg3: bf16):
        %9 = arith.extf %arg3 : bf16 to f32
        "fuse.yield"(%9) : (f32) -> ()
      }) : (tensor<3xbf16>) -> tensor<3xf32>
      %7 = "fuse.reindex"(%6) {from = affine_map<(d0, d1) -> (d0)>} : (tensor<3xf32>) -> tensor<3x256xf32>
      %8 = "fuse.map"(%5, %7) ({
      ^bb0(%arg3: bf16, %arg4: f32):
        %9 = arith.extf %arg3 : bf16 to f32
        %10 = arith.divf %9, %arg4 : f32
        %11 = arith.truncf %10 : f32 to bf16
        %12 = arith.extf %11 : bf16 to f32
        %13 = tt.extern_elementwise %12 {libname = "", libpath = "", pure = true, symbol = "__nv_nearbyintf"} : (f32) -> f32
        %cst = arith.constant -1.270000e+02 : f32
        %14 = arith.maxnumf %13, %cst : f32
        %cst_3 = arith.constant 1.270000e+02 : f32
        %15 = arith.minnumf %14, %cst_3 : f32
        %16 = arith.fptosi %15 : f32 to i8
        "fuse.yield"(%16) : (i8) -> ()
      }) : (tensor<3x256xbf16>, tensor<3x256xf32>) -> tensor<3x256xi8>
      "fuse.write"(%alloc, %8) {offset = affine_map<(d0, d1) -> (d0 * 256 + d1)>} : (memref<3x256xi8>, tensor<3x256xi8>) -> ()
    }) {names = ["quantize_kernel"], origin = {grid = array<i32: 3, 1, 1>, kernel = @quantize_kernel, num_stages = 3 : i32, num_warps = 4 : i32}, reads = array<i32: 0>, writes = array<i32: 1, 2>} : (memref<3x256xbf16>, memref<3xbf16>, memref<3x256xi8>, memref<3x256xbf16>, memref<3x256xi8>, memref<3xbf16>, i32, i32) -> () loc("w8a8.py":102:0)
    %alloc_1 = memref.alloc() : memref<3x32xi32>
    %c3_i32 = arith.constant 3 : i32
    %c32_i32 = arith.constant 32 : i32
    "fuse.group"(%alloc, %arg1, %alloc_1, %alloc, %arg1, %alloc_1, %c3_i32, %c32_i32, %c256_i32, %c256_i32, %c256_i32) ({
      %0 = "fuse.read"(%alloc) {offset = affine_map<(d0, d1) -> (d0 * 256 + d1)>} : (memref<3x256xi8>) -> tensor<3x256xi8>
      %1 = "fuse.read"(%arg1) {offset = affine_map<(d0, d1) -> (d0 * 256 + d1)>} : (memref<32x256xi8>) -> tensor<32x256xi8>
      %2 = "fuse.dot"(%0, %1) {lhs_axes = array<i32: 0>, options = {inputPrecision = 0 : i32, maxNumImpreciseAcc = 0 : i32}, rhs_axes = array<i32: 1>} : (tensor<3x256xi8>, tensor<32x256xi8>) -> tensor<3x32xi32>
      "fuse.write"(%alloc_1, %2) {offset = affine_map<(d0, d1) -> (d0 * 32 + d1)>} : (memref<3x32xi32>, tensor<3x32xi32>) -> ()
    }) {names = ["matmul_kernel"], origin = {grid = array<i32: 1, 1, 1>, kernel = @matmul_kernel, num_stages = 3 : i32, num_warps = 4 : i32}, reads = array<i32: 0, 1>, writes = array<i32: 2>} : (memref<3x256xi8>, memref<32x256xi8>, memref<3x32xi32>, memref<3x256xi8>, memref<32x256xi8>, memref<3x32xi32>, i32, i32, i32, i32, i32) -> () loc("w8a8.py":116:0)
    %alloc_2 = memref.alloc() : memref<3x32xbf16>
    "fuse.group"(%alloc_1, %alloc_0, %arg2, %alloc_2, %alloc_1, %alloc_0, %arg2, %alloc_2, %c32_i32) ({
      %0 = "fuse.read"(%alloc_1) {offset = affine_map<(d0, d1) -> (d0 * 32 + d1)>} : (memref<3x32xi32>) -> tensor<3x32xi32>
      %1 = "fuse.read"(%alloc_0) {offset = affine_map<(d0) -> (d0)>} : (memref<3xbf16>) -> tensor<3xbf16>
      %2 = "fuse.map"(%1) ({
      ^bb0(%arg3: bf16):
        %7 = arith.extf %arg3 : bf16 to f32
        "fuse.yield"(%7) : (f32) -> ()
      }) : (tensor<3xbf16>) -> tensor<3xf32>
      %3 = "fuse.reindex"(%2) {from = affine_map<(d0, d1) -> (d0)>} : (tensor<3xf32>) -> tensor<3x32xf32>
      %4 = "fuse.read"(%arg2) {offset = affine_map<(d0) -> (d0)>} : (memref<32xf32>) -> tensor<32xf32>
      %5 = "fuse.reindex"(%4) {from = affine_map<(d0, d1) -> (d1)>} : (tensor<32xf32>) -> tensor<3x32xf32>
      %6 = "fuse.map"(%0, %3, %5) ({
      ^bb0(%arg3: i32, %arg4: f32, %arg5: f32):
        %7 = arith.sitofp %arg3 : i32 to f32
        %8 = arith.mulf %7, %arg4 : f32
        %9 = arith.mulf %8, %arg5 : f32
        %10 = arith.truncf %9 : f32 to bf16
        "fuse.yield"(%10) : (bf16) -> ()
      }) : (tensor<3x32xi32>, tensor<3x32xf32>, tensor<3x32xf32>) -> tensor<3x32xbf16>
      "fuse.write"(%alloc_2, %6) {offset = affine_map<(d0, d1) -> (d0 * 32 + d1)>} : (memref<3x32xbf16>, tensor<3x32xbf16>) -> ()
    }) {names = ["dequantize_kernel"], origin = {grid = array<i32: 3, 1, 1>, kernel = @dequantize_kernel, num_stages = 3 : i32, num_warps = 4 : i32}, reads = array<i32: 0, 1, 2>, writes = array<i32: 3>} : (memref<3x32xi32>, memref<3xbf16>, memref<32xf32>, memref<3x32xbf16>, memref<3x32xi32>, memref<3xbf16>, memref<32xf32>, memref<3x32xbf16>, i32) -> () loc("w8a8.py":134:0)
    return %alloc_2 : memref<3x32xbf16>
  }
}
