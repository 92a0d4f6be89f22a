// RUN: opt-fuse --split-input-file --verify-diagnostics %s | filecheck %s
// Kernels that nothing launches are kept. Several get a remark that says how to capture launches.

// CHECK: tt.func public @first
// CHECK: tt.func public @second
// expected-remark-re @below {{these 2 kernels. {{.*}}opt_fuse.capture(fn, *args)}}
tt.func public @first() {
  tt.return
}
tt.func public @second() {
  tt.return
}

// -----

// CHECK: // -----
// CHECK: tt.func public @only
tt.func public @only() {
  tt.call @inner() : () -> ()
  tt.return
}
tt.func private @inner() {
  tt.return
}
