/* A libamdhip64.so with no GPU behind it. Host memory is its device memory. */
#define _GNU_SOURCE
#define __HIP_PLATFORM_AMD__
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include "shared.h"

hipError_t hipDriverGetVersion(int *version) { return *version = 70000000, 0; }
hipError_t hipGetLastError(void) { return 0; }
const char *hipGetErrorString(hipError_t status) { return kErrorText; }
hipError_t hipGetDevice(int *device) { return *device = current_device, 0; }
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) { return load(module, image); }
hipError_t hipModuleUnload(hipModule_t module) { return 0; }

hipError_t hipModuleLoadDataEx(hipModule_t *module, const void *image, unsigned count,
                               hipJitOption *options, void **values) {
  return load(module, image);
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  return find_function(function, module, name);
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute name, hipFunction_t function) {
  return *value = name == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

hipError_t hipPointerGetAttribute(void *data, hipPointer_attribute name, hipDeviceptr_t pointer) {
  return *(hipDeviceptr_t *)data = pointer, 0;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  *properties = (hipDeviceProp_t){.sharedMemPerBlock = stand_in_shared_bytes, .warpSize = 64,
                                  .multiProcessorCount = stand_in_cores, .regsPerBlock = 65536,
                                  .maxThreadsPerMultiProcessor = 2048, .cooperativeLaunch = 1};
  strcpy(properties->gcnArchName, stand_in_arch);
  return 0;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned width, unsigned height, unsigned depth, unsigned shared_bytes,
                                 hipStream_t stream, void **parameters, void **extra) {
  return launch((Launch){(uint64_t)function, (uint64_t)stream, {x, y, z}, width * height * depth,
                         shared_bytes, parameters});
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                            unsigned width, unsigned height, unsigned depth,
                                            unsigned shared_bytes, hipStream_t stream, void **parameters) {
  return hipModuleLaunchKernel(function, x, y, z, width, height, depth, shared_bytes, stream, parameters, 0);
}

/* A name that is not here resolves to null, as one that an older runtime lacks would. */
hipError_t hipGetProcAddress(const char *name, void **address, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  Dl_info self;
  dladdr(&stand_in_cores, &self);
  *address = strcmp(name, "hipGetDeviceProperties") ? dlsym(dlopen(self.dli_fname, RTLD_LAZY), name)
                                                    : (void *)hipGetDeviceProperties;
  return 0;
}
