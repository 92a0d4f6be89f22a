#include "driver.h"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <vector>

namespace opt_fuse {
namespace {

// A driver's shared library. It is never closed, as loaded kernels outlive every executable.
class Library {
 public:
  // The environment variable `override` may name the file. Otherwise a copy that XLA has already
  // loaded comes first, because streams mean nothing to any other copy.
  Library(const char* override, std::vector<const char*> names) {
    if (const char* path = std::getenv(override)) names = {path};
    for (int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const char* name : names) {
        if ((handle_ = dlopen(name, flags))) return;
      }
    }
    const char* reason = dlerror();
    throw std::runtime_error(std::string("cannot load the GPU driver (") +
                             (reason ? reason : names.back()) + "); set " + override +
                             " to its path");
  }

  void* Find(const char* name) const {
    if (void* symbol = dlsym(handle_, name)) return symbol;
    throw std::runtime_error(std::string("the GPU driver has no function ") + name);
  }

 private:
  void* handle_ = nullptr;
};

// A driver function that returns a status, of which 0 is success.
template <typename... Arguments>
struct Function {
  Function(const Library& library, const char* name)
      : name(name), call(reinterpret_cast<int (*)(Arguments...)>(library.Find(name))) {}

  const char* name;
  int (*call)(Arguments...);
};

// What the two drivers do alike, under different names.
class ModuleDriver : public Driver {
 public:
  struct Names {
    const char *get_device, *load_module, *unload_module, *get_function;
  };

  ModuleDriver(Library library, Names names)
      : library_(library),
        get_device_(library, names.get_device),
        load_module_(library, names.load_module),
        unload_module_(library, names.unload_module),
        get_function_(library, names.get_function) {}

  int CurrentDevice() const override {
    int device = 0;
    Call(get_device_, &device);
    return device;
  }

  void* Load(std::string_view binary, const std::string& name,
             const LaunchShape& shape) const override {
    // An ELF image must be aligned, which an attribute need not be.
    const std::string image(binary);
    void* module = nullptr;
    Call(load_module_, &module, image.c_str());
    try {
      void* function = nullptr;
      Call(get_function_, &function, module, name.c_str());
      Configure(function, shape);
      return function;
    } catch (...) {
      unload_module_.call(module);
      throw;
    }
  }

 protected:
  virtual const char* Describe(int status) const = 0;
  virtual void Configure(void* /*function*/, const LaunchShape& /*shape*/) const {}

  template <typename Callee, typename... Values>
  void Call(const Callee& function, Values... values) const {
    if (int status = function.call(values...)) {
      const char* reason = Describe(status);
      throw std::runtime_error(std::string(function.name) + " failed with error " +
                               std::to_string(status) + ": " + (reason ? reason : "unknown"));
    }
  }

  Library library_;

 private:
  Function<int*> get_device_;
  Function<void**, const void*> load_module_;
  Function<void*> unload_module_;
  Function<void**, void*, const char*> get_function_;
};

class Cuda final : public ModuleDriver {
 public:
  Cuda()
      : ModuleDriver({"OPT_FUSE_CUDA_DRIVER", {"libcuda.so.1"}},
                     {"cuCtxGetDevice", "cuModuleLoadData", "cuModuleUnload",
                      "cuModuleGetFunction"}) {}

  void Launch(void* function, const LaunchShape& shape, void* stream,
              void** parameters) const override {
    Attribute attributes[3];
    unsigned count = 0;
    if (shape.cooperative) attributes[count++] = {kCooperative, {1}};
    if (shape.cluster > 1) attributes[count++] = {kClusterDimension, {shape.cluster, 1, 1}};
    if (shape.dependent) attributes[count++] = {kProgrammaticStreamSerialization, {1}};
    const Config config{{shape.grid[0] * shape.cluster, shape.grid[1], shape.grid[2]},
                        {shape.threads, 1, 1},
                        shape.shared_bytes,
                        stream,
                        attributes,
                        count};
    Call(launch_, &config, function, parameters, nullptr);
  }

 private:
  // CUlaunchAttribute, CUlaunchConfig and the enumerators, as cuda.h lays them out.
  struct Attribute {
    int id;
    alignas(8) unsigned value[16];
  };
  struct Config {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    Attribute* attributes;
    unsigned attribute_count;
  };
  static constexpr int kCooperative = 2, kClusterDimension = 4;
  static constexpr int kProgrammaticStreamSerialization = 6;
  static constexpr int kMaxDynamicSharedBytes = 8, kNonPortableClusterSizeAllowed = 14;

  // More than either of these needs the function's consent.
  static constexpr unsigned kDefaultSharedBytes = 48 * 1024, kPortableCluster = 8;

  const char* Describe(int status) const override {
    const char* text = nullptr;
    describe_.call(status, &text);
    return text;
  }

  void Configure(void* function, const LaunchShape& shape) const override {
    if (shape.shared_bytes > kDefaultSharedBytes) {
      Call(set_attribute_, function, kMaxDynamicSharedBytes, static_cast<int>(shape.shared_bytes));
    }
    if (shape.cluster > kPortableCluster) {
      Call(set_attribute_, function, kNonPortableClusterSizeAllowed, 1);
    }
  }

  Function<int, const char**> describe_{library_, "cuGetErrorString"};
  Function<void*, int, int> set_attribute_{library_, "cuFuncSetAttribute"};
  Function<const Config*, void*, void**, void**> launch_{library_, "cuLaunchKernelEx"};
};

class Hip final : public ModuleDriver {
 public:
  Hip()
      : ModuleDriver(
            {"OPT_FUSE_HIP_DRIVER", {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"}},
            {"hipGetDevice", "hipModuleLoadData", "hipModuleUnload", "hipModuleGetFunction"}) {}

  void Launch(void* function, const LaunchShape& shape, void* stream,
              void** parameters) const override {
    if (shape.cluster > 1) throw std::runtime_error("ROCm has no clusters of blocks");
    const auto [x, y, z] = shape.grid;
    if (shape.cooperative) {
      Call(launch_cooperative_, function, x, y, z, shape.threads, 1u, 1u, shape.shared_bytes,
           stream, parameters);
    } else {
      Call(launch_, function, x, y, z, shape.threads, 1u, 1u, shape.shared_bytes, stream,
           parameters, nullptr);
    }
  }

 private:
  template <typename... Extra>
  using Launcher = Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                            unsigned, void*, void**, Extra...>;

  const char* Describe(int status) const override { return describe_(status); }

  const char* (*describe_)(int) =
      reinterpret_cast<const char* (*)(int)>(library_.Find("hipGetErrorString"));
  Launcher<void**> launch_{library_, "hipModuleLaunchKernel"};
  Launcher<> launch_cooperative_{library_, "hipModuleLaunchCooperativeKernel"};
};

}  // namespace

// Never destroyed, since XLA's threads may still launch while the process exits.
const Driver& CudaDriver() {
  static const Driver* driver = new Cuda;
  return *driver;
}

const Driver& HipDriver() {
  static const Driver* driver = new Hip;
  return *driver;
}

}  // namespace opt_fuse
