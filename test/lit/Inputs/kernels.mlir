// Small kernels that the fusion tests launch. Every matrix is row-major and 64 wide.

// One program a row: s = max|x|, q = int8(x / s * 127).
tt.func public @quantize(%x: !tt.ptr<f32>, %q: !tt.ptr<i8>, %s: !tt.ptr<f32>) {
  %c64 = arith.constant 64 : i32
  %c127 = arith.constant dense<127.0> : tensor<64xf32>
  %row = tt.get_program_id x : i32
  %start = arith.muli %row, %c64 : i32
  %lanes = tt.make_range {start = 0 : i32, end = 64 : i32} : tensor<64xi32>
  %starts = tt.splat %start : i32 -> tensor<64xi32>
  %offsets = arith.addi %starts, %lanes : tensor<64xi32>
  %xs = tt.splat %x : !tt.ptr<f32> -> tensor<64x!tt.ptr<f32>>
  %from = tt.addptr %xs, %offsets : tensor<64x!tt.ptr<f32>>, tensor<64xi32>
  %values = tt.load %from : tensor<64x!tt.ptr<f32>>
  %sizes = math.absf %values : tensor<64xf32>
  %scale = "tt.reduce"(%sizes) <{axis = 0 : i32}> ({
  ^bb0(%a: f32, %b: f32):
    %max = arith.maxnumf %a, %b : f32
    tt.reduce.return %max : f32
  }) : (tensor<64xf32>) -> f32
  %scales = tt.splat %scale : f32 -> tensor<64xf32>
  %unit = arith.divf %values, %scales : tensor<64xf32>
  %scaled = arith.mulf %unit, %c127 : tensor<64xf32>
  %codes = arith.fptosi %scaled : tensor<64xf32> to tensor<64xi8>
  %qs = tt.splat %q : !tt.ptr<i8> -> tensor<64x!tt.ptr<i8>>
  %to = tt.addptr %qs, %offsets : tensor<64x!tt.ptr<i8>>, tensor<64xi32>
  tt.store %to, %codes : tensor<64x!tt.ptr<i8>>
  %at = tt.addptr %s, %row : !tt.ptr<f32>, i32
  tt.store %at, %scale : !tt.ptr<f32>
  tt.return
}

// One program for each 16 rows: c = a @ transpose(b), by pointers carried through the K loop.
tt.func public @matmul(%a: !tt.ptr<i8>, %b: !tt.ptr<i8>, %c: !tt.ptr<i32>) {
  %c0 = arith.constant 0 : i32
  %c32 = arith.constant 32 : i32
  %c64 = arith.constant 64 : i32
  %c1024 = arith.constant 1024 : i32
  %zero = arith.constant dense<0> : tensor<16x64xi32>
  %a_step = arith.constant dense<32> : tensor<16x32xi32>
  %b_step = arith.constant dense<32> : tensor<64x32xi32>
  %a_gap = arith.constant dense<32> : tensor<512xi32>
  %b_gap = arith.constant dense<32> : tensor<2048xi32>
  %tile = tt.get_program_id x : i32
  %start = arith.muli %tile, %c1024 : i32
  %a_tile = tt.addptr %a, %start : !tt.ptr<i8>, i32
  %i = tt.make_range {start = 0 : i32, end = 512 : i32} : tensor<512xi32>
  %i_row = arith.divsi %i, %a_gap : tensor<512xi32>
  %i_skip = arith.muli %i_row, %a_gap : tensor<512xi32>
  %i_flat = arith.addi %i, %i_skip : tensor<512xi32>
  %a_offsets = tt.reshape %i_flat : tensor<512xi32> -> tensor<16x32xi32>
  %as = tt.splat %a_tile : !tt.ptr<i8> -> tensor<16x32x!tt.ptr<i8>>
  %a_first = tt.addptr %as, %a_offsets : tensor<16x32x!tt.ptr<i8>>, tensor<16x32xi32>
  %j = tt.make_range {start = 0 : i32, end = 2048 : i32} : tensor<2048xi32>
  %j_row = arith.divsi %j, %b_gap : tensor<2048xi32>
  %j_skip = arith.muli %j_row, %b_gap : tensor<2048xi32>
  %j_flat = arith.addi %j, %j_skip : tensor<2048xi32>
  %b_offsets = tt.reshape %j_flat : tensor<2048xi32> -> tensor<64x32xi32>
  %bs = tt.splat %b : !tt.ptr<i8> -> tensor<64x32x!tt.ptr<i8>>
  %b_first = tt.addptr %bs, %b_offsets : tensor<64x32x!tt.ptr<i8>>, tensor<64x32xi32>
  %last:3 = scf.for %k = %c0 to %c64 step %c32 iter_args(%sum = %zero, %pa = %a_first, %pb = %b_first)
      -> (tensor<16x64xi32>, tensor<16x32x!tt.ptr<i8>>, tensor<64x32x!tt.ptr<i8>>) : i32 {
    %lhs = tt.load %pa : tensor<16x32x!tt.ptr<i8>>
    %rows = tt.load %pb : tensor<64x32x!tt.ptr<i8>>
    %rhs = tt.trans %rows {order = array<i32: 1, 0>} : tensor<64x32xi8> -> tensor<32x64xi8>
    %more = tt.dot %lhs, %rhs, %sum : tensor<16x32xi8> * tensor<32x64xi8> -> tensor<16x64xi32>
    %next_a = tt.addptr %pa, %a_step : tensor<16x32x!tt.ptr<i8>>, tensor<16x32xi32>
    %next_b = tt.addptr %pb, %b_step : tensor<64x32x!tt.ptr<i8>>, tensor<64x32xi32>
    scf.yield %more, %next_a, %next_b : tensor<16x64xi32>, tensor<16x32x!tt.ptr<i8>>, tensor<64x32x!tt.ptr<i8>>
  }
  %c_tile = tt.addptr %c, %start : !tt.ptr<i32>, i32
  %o = tt.make_range {start = 0 : i32, end = 1024 : i32} : tensor<1024xi32>
  %c_offsets = tt.reshape %o : tensor<1024xi32> -> tensor<16x64xi32>
  %cs = tt.splat %c_tile : !tt.ptr<i32> -> tensor<16x64x!tt.ptr<i32>>
  %to = tt.addptr %cs, %c_offsets : tensor<16x64x!tt.ptr<i32>>, tensor<16x64xi32>
  tt.store %to, %last#0 : tensor<16x64x!tt.ptr<i32>>
  tt.return
}

// One program an element, through a flat index: y[i] = c[i] * s[i // 64].
tt.func public @dequantize(%c: !tt.ptr<i32>, %s: !tt.ptr<f32>, %y: !tt.ptr<f32>) {
  %c64 = arith.constant 64 : i32
  %i = tt.get_program_id x : i32
  %row = arith.divsi %i, %c64 : i32
  %from = tt.addptr %c, %i : !tt.ptr<i32>, i32
  %sum = tt.load %from : !tt.ptr<i32>
  %at = tt.addptr %s, %row : !tt.ptr<f32>, i32
  %scale = tt.load %at : !tt.ptr<f32>
  %real = arith.sitofp %sum : i32 to f32
  %value = arith.mulf %real, %scale : f32
  %to = tt.addptr %y, %i : !tt.ptr<f32>, i32
  tt.store %to, %value : !tt.ptr<f32>
  tt.return
}

// One program an element: y[i] = x[i] + z[i].
tt.func public @add(%x: !tt.ptr<f32>, %z: !tt.ptr<f32>, %y: !tt.ptr<f32>) {
  %i = tt.get_program_id x : i32
  %left = tt.addptr %x, %i : !tt.ptr<f32>, i32
  %right = tt.addptr %z, %i : !tt.ptr<f32>, i32
  %a = tt.load %left : !tt.ptr<f32>
  %b = tt.load %right : !tt.ptr<f32>
  %sum = arith.addf %a, %b : f32
  %to = tt.addptr %y, %i : !tt.ptr<f32>, i32
  tt.store %to, %sum : !tt.ptr<f32>
  tt.return
}

