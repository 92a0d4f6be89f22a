module attributes {fuse.format = 1 : i32, fuse.target = "h100"} {
  tt.func public @fused_quantize_matmul_dequantize(%arg0: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg1: !tt.ptr<i8> {tt.divisibility = 16 : i32}, %arg2: !tt.ptr<f32> {tt.divisibility = 16 : i32}, %arg3: !tt.ptr<bf16> {tt.divisibility = 16 : i32}, %arg4: i32, %arg5: i32) {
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
    %c128_i32 = arith.constant 128 : i32
    %9 = arith.muli %7, %c128_i32 : i32
    %c16_i32_2 = arith.constant 16 : i32
    %10 = arith.muli %8, %c16_i32_2 : i32
    %11 = arith.addi %9, %10 : i32
    %12 = tt.addptr %arg3, %11 : !tt.ptr<bf16>, i32
    %13 = tt.make_range {end = 4 : i32, start = 0 : i32} : tensor<4xi32>
    %cst = arith.constant dense<32> : tensor<4xi32>
    %14 = arith.muli %13, %cst : tensor<4xi32>
    %15 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %16 = tt.expand_dims %14 {axis = 1 : i32} : tensor<4xi32> -> tensor<4x1xi32>
    %17 = tt.broadcast %16 : tensor<4x1xi32> -> tensor<4x16xi32>
    %18 = tt.expand_dims %15 {axis = 0 : i32} : tensor<16xi32> -> tensor<1x16xi32>
    %19 = tt.broadcast %18 : tensor<1x16xi32> -> tensor<4x16xi32>
    %20 = arith.addi %17, %19 : tensor<4x16xi32>
    %21 = tt.splat %12 : !tt.ptr<bf16> -> tensor<4x16x!tt.ptr<bf16>>
    %22 = tt.addptr %21, %20 : tensor<4x16x!tt.ptr<bf16>>, tensor<4x16xi32>
    %cst_3 = arith.constant dense<0> : tensor<4x16xi32>
    %c1024_i32 = arith.constant 1024 : i32
    %23 = arith.muli %7, %c1024_i32 : i32
    %24 = tt.addptr %arg0, %23 : !tt.ptr<bf16>, i32
    %25 = tt.make_range {end = 4 : i32, start = 0 : i32} : tensor<4xi32>
    %cst_4 = arith.constant dense<256> : tensor<4xi32>
    %26 = arith.muli %25, %cst_4 : tensor<4xi32>
    %27 = tt.make_range {end = 256 : i32, start = 0 : i32} : tensor<256xi32>
    %28 = tt.expand_dims %26 {axis = 1 : i32} : tensor<4xi32> -> tensor<4x1xi32>
    %29 = tt.broadcast %28 : tensor<4x1xi32> -> tensor<4x256xi32>
    %30 = tt.expand_dims %27 {axis = 0 : i32} : tensor<256xi32> -> tensor<1x256xi32>
    %31 = tt.broadcast %30 : tensor<1x256xi32> -> tensor<4x256xi32>
    %32 = arith.addi %29, %31 : tensor<4x256xi32>
    %33 = tt.splat %24 : !tt.ptr<bf16> -> tensor<4x256x!tt.ptr<bf16>>
    %34 = tt.addptr %33, %32 : tensor<4x256x!tt.ptr<bf16>>, tensor<4x256xi32>
    %c4_i32 = arith.constant 4 : i32
    %35 = arith.muli %7, %c4_i32 : i32
    %36 = tt.make_range {end = 4 : i32, start = 0 : i32} : tensor<4xi32>
    %37 = tt.splat %35 : i32 -> tensor<4xi32>
    %38 = arith.addi %37, %36 : tensor<4xi32>
    %39 = tt.splat %arg5 : i32 -> tensor<4xi32>
    %40 = arith.cmpi slt, %38, %39 : tensor<4xi32>
    %41 = tt.expand_dims %40 {axis = 1 : i32} : tensor<4xi1> -> tensor<4x1xi1>
    %42 = tt.broadcast %41 : tensor<4x1xi1> -> tensor<4x256xi1>
    %cst_5 = arith.constant dense<0.000000e+00> : tensor<4x256xbf16>
    %43 = tt.load %34, %42, %cst_5 : tensor<4x256x!tt.ptr<bf16>>
    %44 = arith.extf %43 : tensor<4x256xbf16> to tensor<4x256xf32>
    %45 = math.absf %44 : tensor<4x256xf32>
    %46 = "tt.reduce"(%45) <{axis = 1 : i32}> ({
    ^bb0(%arg6: f32, %arg7: f32):
      %105 = arith.maxnumf %arg6, %arg7 : f32
      tt.reduce.return %105 : f32
    }) : (tensor<4x256xf32>) -> tensor<4xf32>
    %cst_6 = arith.constant dense<0.000000e+00> : tensor<4xf32>
    %47 = arith.maxnumf %46, %cst_6 : tensor<4xf32>
    %cst_7 = arith.constant dense<1.270000e+02> : tensor<4xf32>
    %48 = arith.divf %47, %cst_7 : tensor<4xf32>
    %49 = arith.truncf %48 : tensor<4xf32> to tensor<4xbf16>
    %50 = arith.extf %49 : tensor<4xbf16> to tensor<4xf32>
    %51 = arith.cmpf oeq, %50, %cst_6 : tensor<4xf32>
    %cst_8 = arith.constant dense<1.000000e+00> : tensor<4xbf16>
    %52 = arith.select %51, %cst_8, %49 : tensor<4xi1>, tensor<4xbf16>
    %53 = arith.extf %52 : tensor<4xbf16> to tensor<4xf32>
    %54 = math.absf %53 : tensor<4xf32>
    %cst_9 = arith.constant dense<8.50705917E+37> : tensor<4xf32>
    %55 = arith.cmpf ogt, %54, %cst_9 : tensor<4xf32>
    %cst_10 = arith.constant dense<3.906250e-03> : tensor<4xbf16>
    %cst_11 = arith.constant dense<1.000000e+00> : tensor<4xbf16>
    %56 = arith.select %55, %cst_10, %cst_11 : tensor<4xi1>, tensor<4xbf16>
    %cst_12 = arith.constant dense<1.17549435E-38> : tensor<4xf32>
    %57 = arith.cmpf olt, %54, %cst_12 : tensor<4xf32>
    %cst_13 = arith.constant dense<1.844670e+19> : tensor<4xbf16>
    %58 = arith.select %57, %cst_13, %56 : tensor<4xi1>, tensor<4xbf16>
    %59 = arith.extf %58 : tensor<4xbf16> to tensor<4xf32>
    %60 = arith.mulf %53, %59 : tensor<4xf32>
    %cst_14 = arith.constant dense<1.000000e+00> : tensor<4xf32>
    %61 = arith.divf %cst_14, %60 : tensor<4xf32>
    %cst_15 = arith.constant dense<-1.000000e+00> : tensor<4xf32>
    %62 = arith.mulf %60, %cst_15 : tensor<4xf32>
    %cst_16 = arith.constant dense<1.000000e+00> : tensor<4xf32>
    %63 = math.fma %62, %61, %cst_16 : tensor<4xf32>
    %64 = math.fma %61, %63, %61 : tensor<4xf32>
    %65 = arith.cmpf uno, %64, %64 : tensor<4xf32>
    %66 = arith.select %65, %61, %64 : tensor<4xi1>, tensor<4xf32>
    %67 = arith.extf %52 : tensor<4xbf16> to tensor<4xf32>
    %68 = tt.expand_dims %58 {axis = 1 : i32} : tensor<4xbf16> -> tensor<4x1xbf16>
    %69 = tt.expand_dims %66 {axis = 1 : i32} : tensor<4xf32> -> tensor<4x1xf32>
    %70 = tt.broadcast %68 : tensor<4x1xbf16> -> tensor<4x256xbf16>
    %71 = tt.broadcast %69 : tensor<4x1xf32> -> tensor<4x256xf32>
    %72 = arith.mulf %43, %70 : tensor<4x256xbf16>
    %73 = tt.elementwise_inline_asm "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }" {constraints = "=r,=r,r", packed_element = 2 : i32, pure = true} %72 : tensor<4x256xbf16> -> tensor<4x256xf32>
    %74 = arith.mulf %73, %71 : tensor<4x256xf32>
    %cst_17 = arith.constant dense<-1.270000e+02> : tensor<4x256xf32>
    %75 = arith.maxnumf %74, %cst_17 : tensor<4x256xf32>
    %76 = tt.elementwise_inline_asm "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;" {constraints = "=r,f", packed_element = 1 : i32, pure = true} %75 : tensor<4x256xf32> -> tensor<4x256xf32>
    %77 = tt.elementwise_inline_asm "{ .reg .s32 n0, n1, n2, n3; .reg .b32 upper; cvt.rni.s32.f32 n0, $1; cvt.rni.s32.f32 n1, $2; cvt.rni.s32.f32 n2, $3; cvt.rni.s32.f32 n3, $4; cvt.pack.sat.s8.s32.b32 upper, n3, n2, 0; cvt.pack.sat.s8.s32.b32 $0, n1, n0, upper; }" {constraints = "=r,f,f,f,f", packed_element = 4 : i32, pure = true} %76 : tensor<4x256xf32> -> tensor<4x256xi8>
    %c4096_i32 = arith.constant 4096 : i32
    %78 = arith.muli %8, %c4096_i32 : i32
    %79 = tt.addptr %arg1, %78 : !tt.ptr<i8>, i32
    %80 = tt.make_range {end = 16 : i32, start = 0 : i32} : tensor<16xi32>
    %cst_18 = arith.constant dense<256> : tensor<16xi32>
    %81 = arith.muli %80, %cst_18 : tensor<16xi32>
    %82 = tt.expand_dims %27 {axis = 1 : i32} : tensor<256xi32> -> tensor<256x1xi32>
    %83 = tt.broadcast %82 : tensor<256x1xi32> -> tensor<256x16xi32>
    %84 = tt.expand_dims %81 {axis = 0 : i32} : tensor<16xi32> -> tensor<1x16xi32>
    %85 = tt.broadcast %84 : tensor<1x16xi32> -> tensor<256x16xi32>
    %86 = arith.addi %83, %85 : tensor<256x16xi32>
    %87 = tt.splat %79 : !tt.ptr<i8> -> tensor<256x16x!tt.ptr<i8>>
    %88 = tt.addptr %87, %86 : tensor<256x16x!tt.ptr<i8>>, tensor<256x16xi32>
    %89 = tt.load %88 : tensor<256x16x!tt.ptr<i8>>
    %90 = tt.dot %77, %89, %cst_3, inputPrecision = tf32 : tensor<4x256xi8> * tensor<256x16xi8> -> tensor<4x16xi32>
    %91 = arith.sitofp %90 : tensor<4x16xi32> to tensor<4x16xf32>
    %92 = tt.expand_dims %67 {axis = 1 : i32} : tensor<4xf32> -> tensor<4x1xf32>
    %93 = tt.broadcast %92 : tensor<4x1xf32> -> tensor<4x16xf32>
    %94 = arith.mulf %91, %93 : tensor<4x16xf32>
    %95 = tt.addptr %arg2, %10 : !tt.ptr<f32>, i32
    %96 = tt.splat %95 : !tt.ptr<f32> -> tensor<16x!tt.ptr<f32>>
    %97 = tt.addptr %96, %15 : tensor<16x!tt.ptr<f32>>, tensor<16xi32>
    %98 = tt.load %97 : tensor<16x!tt.ptr<f32>>
    %99 = tt.expand_dims %98 {axis = 0 : i32} : tensor<16xf32> -> tensor<1x16xf32>
    %100 = tt.broadcast %99 : tensor<1x16xf32> -> tensor<4x16xf32>
    %101 = arith.mulf %94, %100 : tensor<4x16xf32>
    %102 = arith.truncf %101 : tensor<4x16xf32> to tensor<4x16xbf16>
    %103 = tt.expand_dims %40 {axis = 1 : i32} : tensor<4xi1> -> tensor<4x1xi1>
    %104 = tt.broadcast %103 : tensor<4x1xi1> -> tensor<4x16xi1>
    tt.store %22, %102, %104 : tensor<4x16x!tt.ptr<bf16>>
    tt.return
  } loc("w8a8.py":116:0)
  func.func @main(%arg0: memref<3x256xbf16>, %arg1: memref<32x256xi8>, %arg2: memref<32xf32>) -> memref<3x32xbf16> {
    %alloc = memref.alloc() : memref<3x32xbf16>
    %c1_i32 = arith.constant 1 : i32
    %c3_i32 = arith.constant 3 : i32
    "fuse.launch"(%arg0, %arg1, %arg2, %alloc, %c1_i32, %c3_i32) {enable_fp_fusion = false, fuse.fusion = "auto", fuse.tile = {block_k = 256 : i32, block_m = 4 : i32, block_n = 16 : i32, num_stages = 1 : i32, num_warps = 2 : i32}, grid = array<i32: 2, 1, 1>, kernel = @fused_quantize_matmul_dequantize, num_stages = 1 : i32, num_warps = 2 : i32} : (memref<3x256xbf16>, memref<32x256xi8>, memref<32xf32>, memref<3x32xbf16>, i32, i32) -> () loc("w8a8.py":116:0)
    return %alloc : memref<3x32xbf16>
  }
}
