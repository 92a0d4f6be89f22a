module attributes {fuse.format = 1 : i32, fuse.target = "h100"} {
  tt.func public @copy(%from: !tt.ptr<f32>, %to: !tt.ptr<f32>, %n: i32) {
    %lane = tt.make_range {start = 0 : i32, end = 8 : i32} : tensor<8xi32>
    %column = tt.expand_dims %lane {axis = 1 : i32} : tensor<8xi32> -> tensor<8x1xi32>
    %limit = tt.splat %n : i32 -> tensor<8x1xi32>
    %live = arith.cmpi slt, %column, %limit : tensor<8x1xi32>
    %source = tt.splat %from : !tt.ptr<f32> -> tensor<8x1x!tt.ptr<f32>>
    %sources = tt.addptr %source, %column : tensor<8x1x!tt.ptr<f32>>, tensor<8x1xi32>
    %values = tt.load %sources, %live : tensor<8x1x!tt.ptr<f32>>
    %result = tt.splat %to : !tt.ptr<f32> -> tensor<8x1x!tt.ptr<f32>>
    %results = tt.addptr %result, %column : tensor<8x1x!tt.ptr<f32>>, tensor<8x1xi32>
    tt.store %results, %values, %live : tensor<8x1x!tt.ptr<f32>>
    tt.return
  }
  func.func @main(%x: memref<6xf32>) -> memref<6xf32> {
    %n = arith.constant 6 : i32
    %y = memref.alloc() : memref<6xf32>
    "fuse.launch"(%x, %y, %n) {kernel = @copy, grid = array<i32: 1, 1, 1>, num_warps = 4 : i32}
        : (memref<6xf32>, memref<6xf32>, i32) -> ()
    return %y : memref<6xf32>
  }
}
