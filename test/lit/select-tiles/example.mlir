// RUN: opt-fuse %root/examples/w8a8_decode.mlir 2>&1 >/dev/null | filecheck %s
// RUN: opt-fuse --raise-kernels --select-tiles %root/examples/w8a8_decode.mlir 2>&1 | filecheck --check-prefix=KEPT %s
// Each decision gives both estimates. An author's matmul stays where a new one would gain little.
// CHECK: are one kernel: predicted {{[0-9.]+}} us merged and {{[0-9.]+}} us apart on h100
// CHECK: gets the tile {{.*}}: predicted {{[0-9.]+}} us [select-tiles:tile]
// KEPT: @matmul_kernel keeps its own kernel: predicted {{[0-9.]+}} us emitted and {{[0-9.]+}} us as written
// KEPT-NOT: tile = {
