// The few calls that a launch needs from a GPU driver, which is found at run time so that one
// library serves CUDA and ROCm and builds without either.

#ifndef OPT_FUSE_RUNTIME_FFI_DRIVER_H_
#define OPT_FUSE_RUNTIME_FFI_DRIVER_H_

#include <array>
#include <string>
#include <string_view>

namespace opt_fuse {

struct LaunchShape {
  std::array<unsigned, 3> grid;  // In programs. A program is `cluster` blocks.
  unsigned threads;
  unsigned shared_bytes;
  unsigned cluster;
  bool cooperative;
  bool dependent;  // It may start while the launch before it still runs.
};

// Every method throws std::runtime_error, naming the call that failed and the driver's reason.
class Driver {
 public:
  virtual ~Driver() = default;

  // XLA makes an executable's device current before it calls any handler.
  virtual int CurrentDevice() const = 0;

  // Loads a binary on the current device, and returns its kernel called `name`.
  virtual void* Load(std::string_view binary, const std::string& name,
                     const LaunchShape& shape) const = 0;

  virtual void Launch(void* function, const LaunchShape& shape, void* stream,
                      void** parameters) const = 0;
};

// Each opens its library on first use, and tries again after a failure.
const Driver& CudaDriver();
const Driver& HipDriver();

}  // namespace opt_fuse

#endif  // OPT_FUSE_RUNTIME_FFI_DRIVER_H_
