// The XLA FFI handler: one custom call is one launch of a kernel that its attributes hold.
// runtime/jax/custom_call.py writes those attributes, and says what each means.

#include <cstdint>
#include <exception>
#include <limits>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "driver.h"
#include "xla/ffi/api/ffi.h"

namespace opt_fuse {
namespace {

namespace ffi = xla::ffi;

// Of the attributes. An exported function may outlive the library that it was made with.
// Format 2 adds `dependent` to format 1.
constexpr int64_t kOldestFormatVersion = 1, kFormatVersion = 2;

// Kernels are compiled on the promise that every buffer starts on such a boundary.
constexpr uintptr_t kAlignment = 16;

using Integers = ffi::Span<const int64_t>;

template <typename T>
T Attribute(const ffi::Dictionary& attributes, const char* name) {
  auto value = attributes.get<T>(name);
  if (!value.has_value()) {
    throw std::invalid_argument(std::string("attribute '") + name +
                                "' is missing or has the wrong type");
  }
  return *value;
}

unsigned Extent(int64_t value, const char* what) {
  if (value < 0 || value > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument(std::string(what) + " is out of range: " + std::to_string(value));
  }
  return static_cast<unsigned>(value);
}

LaunchShape ShapeOf(const ffi::Dictionary& attributes) {
  const auto grid = Attribute<Integers>(attributes, "grid");
  if (grid.size() != 3) throw std::invalid_argument("the grid must have three axes");
  const auto extent = [&](const char* name) {
    return Extent(Attribute<int64_t>(attributes, name), name);
  };
  return {{Extent(grid[0], "grid"), Extent(grid[1], "grid"), Extent(grid[2], "grid")},
          extent("threads"),
          extent("shared_bytes"),
          extent("cluster"),
          extent("cooperative") != 0,
          extent("version") >= 2 && extent("dependent") != 0};
}

// The kernels that are loaded, by driver, device and digest. Executables that hold the same binary
// share it, and it stays loaded because a command buffer may still name it.
class LoadedKernels {
 public:
  void* Get(const Driver& driver, const ffi::Dictionary& attributes, const LaunchShape& shape) {
    const auto key = std::make_tuple(reinterpret_cast<uintptr_t>(&driver), driver.CurrentDevice(),
                                     Attribute<std::string_view>(attributes, "digest"));
    {
      std::shared_lock lock(mutex_);
      if (auto found = functions_.find(key); found != functions_.end()) return found->second;
    }
    std::unique_lock lock(mutex_);
    if (auto found = functions_.find(key); found != functions_.end()) return found->second;
    const auto binary = Attribute<std::string_view>(attributes, "binary");
    if (binary.empty()) throw std::invalid_argument("the binary is empty");
    const std::string name(Attribute<std::string_view>(attributes, "name"));
    return functions_.emplace(key, driver.Load(binary, name, shape)).first->second;
  }

 private:
  std::shared_mutex mutex_;
  std::map<std::tuple<uintptr_t, int, std::string>, void*, std::less<>> functions_;
};

LoadedKernels& Kernels() {
  static auto* kernels = new LoadedKernels;
  return *kernels;
}

ffi::AnyBuffer BufferAt(size_t index, const ffi::RemainingArgs& operands,
                        const ffi::RemainingRets& results) {
  if (index < operands.size()) {
    if (auto buffer = operands.get<ffi::AnyBuffer>(index); buffer.has_value()) return *buffer;
  } else if (auto buffer = results.get<ffi::AnyBuffer>(index - operands.size());
             buffer.has_value()) {
    return **buffer;
  }
  throw std::invalid_argument("a parameter names buffer " + std::to_string(index) +
                              ", which the call does not have");
}

// Each parameter in a 64-bit slot. The driver reads a narrower one from the slot's first bytes.
std::vector<uint64_t> ParametersOf(const ffi::Dictionary& attributes,
                                   const ffi::RemainingArgs& operands,
                                   const ffi::RemainingRets& results) {
  const auto buffers = Attribute<Integers>(attributes, "buffers");
  const auto values = Attribute<Integers>(attributes, "values");
  if (buffers.size() != values.size()) {
    throw std::invalid_argument("'buffers' and 'values' differ in length");
  }
  std::vector<uint64_t> parameters(values.begin(), values.end());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (buffers[i] < 0) continue;
    const auto address =
        reinterpret_cast<uintptr_t>(BufferAt(buffers[i], operands, results).untyped_data());
    if (address % kAlignment != 0) {
      throw std::invalid_argument("buffer " + std::to_string(buffers[i]) +
                                  " is not aligned to 16 bytes");
    }
    parameters[i] += address;
  }
  return parameters;
}

// Runs one stage, and turns whatever it throws into an error that names the kernel.
template <typename Stage>
ffi::Error Guarded(const ffi::Dictionary& attributes, Stage stage) {
  const auto failure = [&](ffi::ErrorCode code, const char* reason) {
    const auto text = [&](const char* name) {
      auto value = attributes.get<std::string_view>(name);
      return std::string(value.has_value() ? *value : "?");
    };
    return ffi::Error(code, "opt-fuse: kernel " + text("name") + ", compiled for " +
                                text("target") + ": " + reason);
  };
  try {
    const auto version = Attribute<int64_t>(attributes, "version");
    if (version < kOldestFormatVersion || version > kFormatVersion) {
      throw std::invalid_argument("the call has format " + std::to_string(version) +
                                  " and this library reads formats " +
                                  std::to_string(kOldestFormatVersion) + " to " +
                                  std::to_string(kFormatVersion) + "; export the function again");
    }
    stage();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return failure(ffi::ErrorCode::kInternal, error.what());
  } catch (...) {
    return failure(ffi::ErrorCode::kUnknown, "an unknown exception");
  }
}

// XLA runs this before it records a command buffer, so that recording sees only the launch.
template <const Driver& (*GetDriver)()>
ffi::Error Initialize(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return Guarded(attributes, [&] { Kernels().Get(GetDriver(), attributes, ShapeOf(attributes)); });
}

template <const Driver& (*GetDriver)()>
ffi::Error Execute(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Guarded(attributes, [&] {
    const LaunchShape shape = ShapeOf(attributes);
    std::vector<uint64_t> parameters = ParametersOf(attributes, operands, results);
    if (shape.grid[0] == 0 || shape.grid[1] == 0 || shape.grid[2] == 0) return;
    std::vector<void*> addresses;
    addresses.reserve(parameters.size());
    for (uint64_t& parameter : parameters) addresses.push_back(&parameter);
    const Driver& driver = GetDriver();
    driver.Launch(Kernels().Get(driver, attributes, shape), shape, stream, addresses.data());
  });
}

}  // namespace
}  // namespace opt_fuse

#define OPT_FUSE_DEFINE_HANDLERS(platform, driver)                                                \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                                  \
      opt_fuse_initialize_##platform, opt_fuse::Initialize<driver>,                               \
      xla::ffi::Ffi::Bind<xla::ffi::ExecutionStage::kInitialize>()                                \
          .RemainingArgs()                                                                        \
          .RemainingRets()                                                                        \
          .Attrs(),                                                                               \
      {xla::ffi::Traits::kCmdBufferCompatible});                                                  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(opt_fuse_execute_##platform, opt_fuse::Execute<driver>,           \
                                xla::ffi::Ffi::Bind()                                             \
                                    .Ctx<xla::ffi::PlatformStream<void*>>()                       \
                                    .RemainingArgs()                                              \
                                    .RemainingRets()                                              \
                                    .Attrs(),                                                     \
                                {xla::ffi::Traits::kCmdBufferCompatible})

#pragma GCC visibility push(default)

OPT_FUSE_DEFINE_HANDLERS(cuda, opt_fuse::CudaDriver);
OPT_FUSE_DEFINE_HANDLERS(rocm, opt_fuse::HipDriver);

// What registration checks before it hands XLA anything: the FFI's version, then the call's.
extern "C" const int opt_fuse_versions[] = {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR,
                                            opt_fuse::kFormatVersion};

#pragma GCC visibility pop
