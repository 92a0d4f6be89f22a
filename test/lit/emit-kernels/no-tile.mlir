// RUN: not opt-fuse --raise-kernels --fuse-epilogue --emit-kernels %root/examples/w8a8_decode.mlir 2>&1 | filecheck %s
// A merged group has no author's launch to go back to, so it needs a tile.
// CHECK: w8a8.py:{{[0-9]+}}:0: error: {{.*}} has no tile; run select-tiles first
