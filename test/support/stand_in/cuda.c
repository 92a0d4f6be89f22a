/* A libcuda.so.1 with no GPU behind it. Host memory is its device memory. */
#include "cuda.h"

#include "shared.h"

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }
CUresult cuGetErrorString(CUresult status, const char **text) { return *text = kErrorText, 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, 0; }
CUresult cuDeviceGetCount(int *count) { return *count = 2, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (void *)1, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (void *)1, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current_device, 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return *value = 0, 0; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = 0, 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return load(module, image); }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return 0; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return find_function(function, module, name);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
  return *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
  switch (name) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return *value = stand_in_shared_bytes, 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = stand_in_cores, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return *value = 65536, 0;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return *value = 32, 0;
    default: return *value = 0, 0;
  }
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute name, CUdeviceptr pointer) {
  return *(CUdeviceptr *)data = pointer, 0;
}

/* The words of a descriptor: 0 is the address, 2 the fill, 3 on the sizes, 8 on the strides.
   From word 12 on, 16 bits each: the rank, the type, the swizzle, and the box. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  memset(map, 0, sizeof *map);
  map->opaque[0] = (uint64_t)address;
  map->opaque[2] = fill;
  memcpy(&map->opaque[3], sizes, rank * sizeof *sizes);
  memcpy(&map->opaque[8], strides, (rank - 1) * sizeof *strides);
  uint16_t tile[8] = {rank, type, swizzle};
  for (unsigned axis = 0; axis < rank; axis++) tile[3 + axis] = box[axis];
  memcpy(&map->opaque[12], tile, sizeof tile);
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  unsigned dependent = 0;
  for (unsigned i = 0; i < config->numAttrs; i++)
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      dependent = config->attrs[i].value.programmaticStreamSerializationAllowed;
  return launch((Launch){(uint64_t)function, (uint64_t)config->hStream,
                         {config->gridDimX, config->gridDimY, config->gridDimZ},
                         config->blockDimX * config->blockDimY * config->blockDimZ,
                         config->sharedMemBytes, parameters, dependent});
}
