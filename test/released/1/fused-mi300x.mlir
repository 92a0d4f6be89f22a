module attributes {fuse.format = 1 : i32, fuse.target = "mi300x"} {
  tt.func public @fused_quantize_matmul_dequantize(%arg0: !tt.ptr<bf16> {tt.divisibility = 16 : i32, tt.pointer_range = 32 : i32}, %arg1: !tt.ptr<i8> {tt.divisibility = 16 : i32, tt.pointer_range = 32 : i32}, %arg2: !tt.ptr<f32> {tt.divisibility = 16 : i32, tt.pointer_range = 32 : i32}, %arg3: !tt.ptr<bf16> {tt.divisibility = 16 : i32, tt.pointer_range = 32 : i32}, %arg4: i32, %arg5: i32) {
    %0 = tt.get_program_id x : i32
    %c16_i32 = arith.constant 16 : i32
    %1 = arith.divsi %0, %c16_i32 : i32
    %c8_i32 = arith.constant 8 : i32
    %2 = arith.muli %1, %c8_i32 : i32
    %3 = arith.subi %arg4, %2 : i32
    %c8_i32_0 = arith.constant 8 : i32
    %4 = arith.minsi %3, %c8_i32_0 : i32
    %c16_i32_1 = arith.constant 16 : i32
    %5 = arith.remsi %0, %c16_i32_1 : i32
    %6 = arith.remui %5, %4 : i32
    %7 = arith.addi %2, %6 : i32
    %8 = arith.divui %5, %4 : i32
    %c512_i32 = arith.constant 512 : i32
    %9 = arith.muli %7, %c512_i32 : i32
    %c16_i32_2 = arith.constant 16 : i32
    %10 = arith.muli %8, %c16_i32_2 : i32
    %11 = arith.addi %9, %10 : i32
    %12 = tt.addptr %arg3, %11 : !tt.ptr<bf16>, i32
    %13 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %cst = arith.constant dense<32> : tensor<16xi32>
    %14 = arith.muli %13, %cst : tensor<16xi32>
    %15 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %16 = tt.expand_dims %14 {axis = 1 : i32} : tensor<16xi32> -> tensor<16x1xi32>
    %17 = tt.broadcast %16 : tensor<16x1xi32> -> tensor<16x16xi32>
    %18 = tt.expand_dims %15 {axis = 0 : i32} : tensor<16xi32> -> tensor<1x16xi32>
    %19 = tt.broadcast %18 : tensor<1x16xi32> -> tensor<16x16xi32>
    %20 = arith.addi %17, %19 : tensor<16x16xi32>
    %21 = tt.splat %12 : !tt.ptr<bf16> -> tensor<16x16x!tt.ptr<bf16>>
    %22 = tt.addptr %21, %20 : tensor<16x16x!tt.ptr<bf16>>, tensor<16x16xi32>
    %cst_3 = arith.constant dense<0> : tensor<16x16xi32>
    %c4096_i32 = arith.constant 4096 : i32
    %23 = arith.muli %7, %c4096_i32 : i32
    %24 = tt.addptr %arg0, %23 : !tt.ptr<bf16>, i32
    %25 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %cst_4 = arith.constant dense<256> : tensor<16xi32>
    %26 = arith.muli %25, %cst_4 : tensor<16xi32>
    %27 = tt.make_range {end = 256 : i32, start = 0 : i32} : tensor<256xi32>
    %28 = tt.expand_dims %26 {axis = 1 : i32} : tensor<16xi32> -> tensor<16x1xi32>
    %29 = tt.broadcast %28 : tensor<16x1xi32> -> tensor<16x256xi32>
    %30 = tt.expand_dims %27 {axis = 0 : i32} : tensor<256xi32> -> tensor<1x256xi32>
    %31 = tt.broadcast %30 : tensor<1x256xi32> -> tensor<16x256xi32>
    %32 = arith.addi %29, %31 : tensor<16x256xi32>
    %33 = tt.splat %24 : !tt.ptr<bf16> -> tensor<16x256x!tt.ptr<bf16>>
    %34 = tt.addptr %33, %32 : tensor<16x256x!tt.ptr<bf16>>, tensor<16x256xi32>
    %c16_i32_5 = arith.constant 16 : i32
    %35 = arith.muli %7, %c16_i32_5 : i32
    %36 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %37 = tt.splat %35 : i32 -> tensor<16xi32>
    %38 = arith.addi %37, %36 : tensor<16xi32>
    %39 = tt.splat %arg5 : i32 -> tensor<16xi32>
    %40 = arith.cmpi slt, %38, %39 : tensor<16xi32>
    %41 = tt.expand_dims %40 {axis = 1 : i32} : tensor<16xi1> -> tensor<16x1xi1>
    %42 = tt.broadcast %41 : tensor<16x1xi1> -> tensor<16x256xi1>
    %cst_6 = arith.constant dense<0.000000e+00> : tensor<16x256xbf16>
    %43 = tt.load %34, %42, %cst_6 : tensor<16x256x!tt.ptr<bf16>>
    %44 = arith.extf %43 : tensor<16x256xbf16> to tensor<16x256xf32>
    %45 = math.absf %44 : tensor<16x256xf32>
    %46 = "tt.reduce"(%45) <{axis = 1 : i32}> ({
    ^bb0(%arg6: f32, %arg7: f32):
      %107 = arith.maxnumf %arg6, %arg7 : f32
      tt.reduce.return %107 : f32
    }) : (tensor<16x256xf32>) -> tensor<16xf32>
    %cst_7 = arith.constant dense<0.000000e+00> : tensor<16xf32>
    %47 = arith.maxnumf %46, %cst_7 : tensor<16xf32>
    %cst_8 = arith.constant dense<1.270000e+02> : tensor<16xf32>
    %48 = arith.divf %47, %cst_8 : tensor<16xf32>
    %49 = arith.truncf %48 : tensor<16xf32> to tensor<16xbf16>
    %50 = arith.extf %49 : tensor<16xbf16> to tensor<16xf32>
    %51 = arith.cmpf oeq, %50, %cst_7 : tensor<16xf32>
    %cst_9 = arith.constant dense<1.000000e+00> : tensor<16xbf16>
    %52 = arith.select %51, %cst_9, %49 : tensor<16xi1>, tensor<16xbf16>
    %53 = arith.extf %52 : tensor<16xbf16> to tensor<16xf32>
    %54 = math.absf %53 : tensor<16xf32>
    %cst_10 = arith.constant dense<8.50705917E+37> : tensor<16xf32>
    %55 = arith.cmpf ogt, %54, %cst_10 : tensor<16xf32>
    %cst_11 = arith.constant dense<3.906250e-03> : tensor<16xf32>
    %cst_12 = arith.constant dense<1.000000e+00> : tensor<16xf32>
    %56 = arith.select %55, %cst_11, %cst_12 : tensor<16xi1>, tensor<16xf32>
    %cst_13 = arith.constant dense<1.17549435E-38> : tensor<16xf32>
    %57 = arith.cmpf olt, %54, %cst_13 : tensor<16xf32>
    %cst_14 = arith.constant dense<1.84467441E+19> : tensor<16xf32>
    %58 = arith.select %57, %cst_14, %56 : tensor<16xi1>, tensor<16xf32>
    %59 = arith.mulf %53, %58 : tensor<16xf32>
    %cst_15 = arith.constant dense<1.000000e+00> : tensor<16xf32>
    %60 = tt.precise_divf %cst_15, %59 : tensor<16xf32>
    %61 = arith.extf %52 : tensor<16xbf16> to tensor<16xf32>
    %62 = tt.expand_dims %58 {axis = 1 : i32} : tensor<16xf32> -> tensor<16x1xf32>
    %63 = tt.expand_dims %60 {axis = 1 : i32} : tensor<16xf32> -> tensor<16x1xf32>
    %64 = tt.broadcast %62 : tensor<16x1xf32> -> tensor<16x256xf32>
    %65 = tt.broadcast %63 : tensor<16x1xf32> -> tensor<16x256xf32>
    %66 = arith.mulf %44, %64 : tensor<16x256xf32>
    %67 = arith.mulf %66, %65 : tensor<16x256xf32>
    %cst_16 = arith.constant dense<-1.270000e+02> : tensor<16x256xf32>
    %68 = arith.maxnumf %67, %cst_16 : tensor<16x256xf32>
    %cst_17 = arith.constant dense<1.270000e+02> : tensor<16x256xf32>
    %69 = arith.minnumf %68, %cst_17 : tensor<16x256xf32>
    %70 = tt.bitcast %69 : tensor<16x256xf32> -> tensor<16x256xi32>
    %cst_18 = arith.constant dense<16> : tensor<16x256xi32>
    %71 = arith.shrui %70, %cst_18 : tensor<16x256xi32>
    %cst_19 = arith.constant dense<1> : tensor<16x256xi32>
    %72 = arith.andi %71, %cst_19 : tensor<16x256xi32>
    %73 = arith.addi %70, %72 : tensor<16x256xi32>
    %cst_20 = arith.constant dense<32767> : tensor<16x256xi32>
    %74 = arith.addi %73, %cst_20 : tensor<16x256xi32>
    %cst_21 = arith.constant dense<-65536> : tensor<16x256xi32>
    %75 = arith.andi %74, %cst_21 : tensor<16x256xi32>
    %76 = tt.bitcast %75 : tensor<16x256xi32> -> tensor<16x256xf32>
    %cst_22 = arith.constant dense<0x4B400000> : tensor<16x256xf32>
    %77 = arith.addf %76, %cst_22 : tensor<16x256xf32>
    %78 = tt.bitcast %77 : tensor<16x256xf32> -> tensor<16x256xi32>
    %79 = arith.trunci %78 : tensor<16x256xi32> to tensor<16x256xi8>
    %c4096_i32_23 = arith.constant 4096 : i32
    %80 = arith.muli %8, %c4096_i32_23 : i32
    %81 = tt.addptr %arg1, %80 : !tt.ptr<i8>, i32
    %82 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %cst_24 = arith.constant dense<256> : tensor<16xi32>
    %83 = arith.muli %82, %cst_24 : tensor<16xi32>
    %84 = tt.expand_dims %27 {axis = 1 : i32} : tensor<256xi32> -> tensor<256x1xi32>
    %85 = tt.broadcast %84 : tensor<256x1xi32> -> tensor<256x16xi32>
    %86 = tt.expand_dims %83 {axis = 0 : i32} : tensor<16xi32> -> tensor<1x16xi32>
    %87 = tt.broadcast %86 : tensor<1x16xi32> -> tensor<256x16xi32>
    %88 = arith.addi %85, %87 : tensor<256x16xi32>
    %89 = tt.splat %81 : !tt.ptr<i8> -> tensor<256x16x!tt.ptr<i8>>
    %90 = tt.addptr %89, %88 : tensor<256x16x!tt.ptr<i8>>, tensor<256x16xi32>
    %91 = tt.load %90 : tensor<256x16x!tt.ptr<i8>>
    %92 = tt.dot %79, %91, %cst_3, inputPrecision = tf32 : tensor<16x256xi8> * tensor<256x16xi8> -> tensor<16x16xi32>
    %93 = arith.sitofp %92 : tensor<16x16xi32> to tensor<16x16xf32>
    %94 = tt.expand_dims %61 {axis = 1 : i32} : tensor<16xf32> -> tensor<16x1xf32>
    %95 = tt.broadcast %94 : tensor<16x1xf32> -> tensor<16x16xf32>
    %96 = arith.mulf %93, %95 : tensor<16x16xf32>
    %97 = tt.addptr %arg2, %10 : !tt.ptr<f32>, i32
    %98 = tt.splat %97 : !tt.ptr<f32> -> tensor<16x!tt.ptr<f32>>
    %99 = tt.addptr %98, %15 : tensor<16x!tt.ptr<f32>>, tensor<16xi32>
    %100 = tt.load %99 : tensor<16x!tt.ptr<f32>>
    %101 = tt.expand_dims %100 {axis = 0 : i32} : tensor<16xf32> -> tensor<1x16xf32>
    %102 = tt.broadcast %101 : tensor<1x16xf32> -> tensor<16x16xf32>
    %103 = arith.mulf %96, %102 : tensor<16x16xf32>
    %104 = arith.truncf %103 : tensor<16x16xf32> to tensor<16x16xbf16>
    %105 = tt.expand_dims %40 {axis = 1 : i32} : tensor<16xi1> -> tensor<16x1xi1>
    %106 = tt.broadcast %105 : tensor<16x1xi1> -> tensor<16x16xi1>
    tt.store %22, %104, %106 : tensor<16x16x!tt.ptr<bf16>>
    tt.return
  } loc("w8a8.py":116:0)
  func.func @main(%arg0: memref<3x256xbf16>, %arg1: memref<32x256xi8>, %arg2: memref<32xf32>) -> memref<3x32xbf16> {
    %alloc = memref.alloc() : memref<3x32xbf16>
    %c1_i32 = arith.constant 1 : i32
    %c3_i32 = arith.constant 3 : i32
    "fuse.launch"(%arg0, %arg1, %arg2, %alloc, %c1_i32, %c3_i32) {enable_fp_fusion = false, fuse.fusion = "auto", fuse.tile = {block_k = 256 : i32, block_m = 16 : i32, block_n = 16 : i32, num_stages = 1 : i32, num_warps = 2 : i32}, grid = array<i32: 2, 1, 1>, kernel = @fused_quantize_matmul_dequantize, num_stages = 1 : i32, num_warps = 2 : i32} : (memref<3x256xbf16>, memref<32x256xi8>, memref<32xf32>, memref<3x32xbf16>, i32, i32) -> () loc("w8a8.py":116:0)
    return %alloc : memref<3x32xbf16>
  }
}
