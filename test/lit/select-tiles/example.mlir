// RUN: opt-fuse %root/examples/w8a8_decode.mlir 2>&1 >/dev/null | filecheck %s
// RUN: opt-fuse --raise-kernels --select-tiles %root/examples/w8a8_decode.mlir 2>&1 | filecheck --check-prefix=ALONE %s
// Each decision gives both estimates. An author's matmul gives way only to a clear gain.
// CHECK: are one kernel: predicted {{[0-9.]+}} us merged and {{[0-9.]+}} us apart on h100
// CHECK: gets the tile {{.*}}: predicted {{[0-9.]+}} us [select-tiles:tile]
// ALONE: @matmul_kernel gets the tile {{.*}}gemv=True: predicted {{[0-9.]+}} us emitted and {{[0-9.]+}} us as written
// ALONE: tile = {
// ALONE-NOT: tile = {
