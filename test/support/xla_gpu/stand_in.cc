// What the handler meets on a GPU, for a machine with none: both vendors' drivers, written against
// their own headers, and the two things that XLA does only on a GPU, which are to give a stream
// and to run the initialize stage. Host memory is the device's.

#define __HIP_PLATFORM_AMD__
#include <cuda.h>
#include <elf.h>
#include <hip/hip_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace {

constexpr int kFailure = 719;
thread_local int current_device;
thread_local bool recording;

struct Module {
  std::string image, function;
  int device;
  unsigned allowed_shared_bytes;
};

}  // namespace

extern "C" {

struct Launch {
  const char *image, *function;
  uint64_t image_bytes, stream;
  unsigned device, grid[3], threads, shared_bytes, cluster, cooperative;
  void** parameters;
  unsigned dependent = 0;
};

// The test sets and reads these.
XLA_FFI_Handler *stand_in_initialize, *stand_in_execute;
int (*stand_in_on_launch)(const Launch*);
char stand_in_failing[64];
std::atomic<int> stand_in_loads, stand_in_unloads;
}

namespace {

bool Fails(const char* function) { return std::strcmp(function, stand_in_failing) == 0; }

// A real driver is told no size either: it finds the end from the ELF header.
int Load(const char* caller, void* module, const void* image, unsigned allowed_shared_bytes) {
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  if (Fails(caller) || recording || reinterpret_cast<uintptr_t>(image) % 8 ||
      std::strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG)) {
    return kFailure;
  }
  const size_t size = std::max(header->e_shoff + header->e_shnum * header->e_shentsize,
                               header->e_phoff + header->e_phnum * header->e_phentsize);
  *static_cast<Module**>(module) = new Module{
      {static_cast<const char*>(image), size}, "", current_device, allowed_shared_bytes};
  ++stand_in_loads;
  return 0;
}

int Unload(void* module) {
  delete static_cast<Module*>(module);
  ++stand_in_unloads;
  return 0;
}

int Find(const char* caller, void* function, void* module, const char* name) {
  static_cast<Module*>(module)->function = name;
  *static_cast<void**>(function) = module;
  return Fails(caller) ? kFailure : 0;
}

int Run(const char* caller, void* function, Launch launch) {
  const auto& module = *static_cast<Module*>(function);
  if (Fails(caller) || module.device != current_device ||
      launch.shared_bytes > module.allowed_shared_bytes) {
    return kFailure;
  }
  launch.image = module.image.data();
  launch.image_bytes = module.image.size();
  launch.function = module.function.c_str();
  launch.device = current_device;
  return stand_in_on_launch(&launch);
}

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* arguments) {
  arguments->stream = reinterpret_cast<void*>(intptr_t{0x5000} + current_device);
  return nullptr;
}

}  // namespace

extern "C" {

// XLA's CPU backend calls this, and it calls the real handler with XLA's own frame. The execute
// stage runs as if a command buffer were recording, in which no module may be loaded.
XLA_FFI_Error* stand_in_as_on_a_gpu(XLA_FFI_CallFrame* original) {
  if (original->extension_start) return stand_in_execute(original);
  XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                        original->ctx, 0};
  if (XLA_FFI_Error* error = original->api->XLA_FFI_DeviceOrdinal_Get(&device)) return error;
  current_device = device.device_ordinal;
  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = stand_in_initialize(&frame)) return error;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  recording = true;
  XLA_FFI_Error* error = stand_in_execute(&frame);
  recording = false;
  return error;
}

// What each stage tells XLA about itself.
unsigned stand_in_traits(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata{XLA_FFI_Metadata_STRUCT_SIZE};
  XLA_FFI_Metadata_Extension extension{
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  XLA_FFI_CallFrame frame{XLA_FFI_CallFrame_STRUCT_SIZE, &extension.extension_base};
  return handler(&frame) ? 0 : metadata.traits;
}

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "told to fail", CUresult{}; }

CUresult cuCtxGetDevice(CUdevice* device) {
  return *device = current_device, CUresult(Fails(__func__) ? kFailure : 0);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return CUresult(Load(__func__, module, image, 48 * 1024));
}

CUresult cuModuleUnload(CUmodule module) { return CUresult(Unload(module)); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return CUresult(Find(__func__, function, module, name));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  if (name == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    reinterpret_cast<Module*>(function)->allowed_shared_bytes = value;
  }
  return CUresult(Fails(__func__) ? kFailure : 0);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  Launch launch{nullptr, nullptr, 0, reinterpret_cast<uint64_t>(config->hStream), 0,
                {config->gridDimX, config->gridDimY, config->gridDimZ},
                config->blockDimX * config->blockDimY * config->blockDimZ, config->sharedMemBytes,
                1, 0, parameters};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const auto& [id, padding, value] = config->attrs[i];
    if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) launch.cooperative = value.cooperative;
    if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      launch.dependent = value.programmaticStreamSerializationAllowed;
    }
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      launch.cluster = value.clusterDim.x * value.clusterDim.y * value.clusterDim.z;
    }
  }
  return CUresult(Run(__func__, function, launch));
}

const char* hipGetErrorString(hipError_t) { return "told to fail"; }

hipError_t hipGetDevice(int* device) {
  return *device = current_device, hipError_t(Fails(__func__) ? kFailure : 0);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return hipError_t(Load(__func__, module, image, 160 * 1024));
}

hipError_t hipModuleUnload(hipModule_t module) { return hipError_t(Unload(module)); }

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return hipError_t(Find(__func__, function, module, name));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned width, unsigned height, unsigned depth, unsigned shared,
                                 hipStream_t stream, void** parameters, void**) {
  return hipError_t(Run(__func__, function,
                        {nullptr, nullptr, 0, reinterpret_cast<uint64_t>(stream), 0, {x, y, z},
                         width * height * depth, shared, 1, 0, parameters}));
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned x, unsigned y,
                                            unsigned z, unsigned width, unsigned height,
                                            unsigned depth, unsigned shared, hipStream_t stream,
                                            void** parameters) {
  return hipError_t(Run(__func__, function,
                        {nullptr, nullptr, 0, reinterpret_cast<uint64_t>(stream), 0, {x, y, z},
                         width * height * depth, shared, 1, 1, parameters}));
}
}
