/* The HIP runtime, in the release of whichever hip_runtime_api.h it is compiled against. */
#include <string.h>

#include "core.h"

enum { MAX_SHARED_MEMORY = 64 << 10 };

static _Thread_local int selected;

int current_device(void) { return selected; }

static int device_attribute(int *value, hipDeviceAttribute_t attribute, int device) {
  switch (attribute) {
    case hipDeviceAttributeMaxThreadsPerBlock: return SET(value, MAX_THREADS);
    case hipDeviceAttributeMaxBlockDimX: return SET(value, MAX_THREADS);
    case hipDeviceAttributeMaxBlockDimY: return SET(value, 512);
    case hipDeviceAttributeMaxBlockDimZ: return SET(value, 64);
    case hipDeviceAttributeMaxGridDimX: return SET(value, INT32_MAX);
    case hipDeviceAttributeMaxGridDimY: return SET(value, 65535);
    case hipDeviceAttributeMaxGridDimZ: return SET(value, 65534);
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return SET(value, MAX_SHARED_MEMORY);
    case hipDeviceAttributeMaxRegistersPerBlock: return SET(value, 32768);
    case hipDeviceAttributeWarpSize: return SET(value, 64);
    case hipDeviceAttributeMultiprocessorCount: return SET(value, 7);
    case hipDeviceAttributeClockRate: return SET(value, 1500000);
    case hipDeviceAttributeL2CacheSize: return SET(value, 4 << 20);
    case hipDeviceAttributeIntegrated: return SET(value, checked_device(device) == 1);
    default: misuse("the attribute %d is not modelled", attribute);
  }
}

static int describe(hipDeviceProp_t *properties, int device) {
  checked_device(device);
  memset(properties, 0xa5, sizeof *properties);
  strcpy(properties->gcnArchName, "gfx90a:sramecc+:xnack-");
  return 0;
}

/* Takes the packed buffer apart by C's rules, and insists on its exact size. */
static int launch_packed(const Function *function, const Launch *launch, void **extra) {
  const HostKernel *kernel = checked_function(function, selected)->kernel;
  REQUIRE(extra && extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER &&
              extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE && extra[4] == HIP_LAUNCH_PARAM_END,
          "`extra` is malformed");
  void *parameters[MAX_PARAMETERS];
  size_t end = 0, given = *(size_t *)extra[3];
  for (unsigned i = 0; i < kernel->parameter_count; i++) {
    size_t size = kernel->parameters[i].size, offset = (end + size - 1) / size * size;
    parameters[i] = (char *)extra[1] + offset;
    end = offset + size;
  }
  REQUIRE(given == end, "expected %zu bytes of arguments, got %zu", end, given);
  return enqueue_launch(function, launch, parameters);
}

const char *hipGetErrorName(hipError_t status) { return status_name(status); }
hipError_t hipGetLastError(void) { return hipSuccess; }

hipError_t hipInit(unsigned flags) CALL(initialise(flags))
hipError_t hipDriverGetVersion(int *version) CALL(SET(version, HIP_VERSION))
hipError_t hipRuntimeGetVersion(int *version) CALL(SET(version, HIP_VERSION))
hipError_t hipGetDeviceCount(int *count) CALL(SET(count, DEVICES))
hipError_t hipDeviceGet(hipDevice_t *device, int ordinal) CALL(SET(device, checked_device(ordinal)))
hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device)
    CALL(device_name(name, len, device))
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device)
    CALL((checked_device(device), SET(bytes, DEVICE_MEMORY)))
hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device)
    CALL(device_attribute(value, attribute, device))
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device)
    CALL(describe(properties, device))
hipError_t hipGetDevice(int *device) CALL(SET(device, selected))
hipError_t hipSetDevice(int device) CALL(SET(&selected, checked_device(device)))

hipError_t hipMemGetInfo(size_t *left, size_t *total)
    CALL_ON_DEVICE((*total = DEVICE_MEMORY, SET(left, free_memory(selected))))
hipError_t hipMalloc(void **address, size_t bytes) CALL_ON_DEVICE(allocate(address, bytes, selected))
hipError_t hipFree(void *address) CALL_ON_DEVICE(release(address, selected))
hipError_t hipHostMalloc(void **address, size_t bytes, unsigned flags)
    CALL_ON_DEVICE((REQUIRE(flags == hipHostMallocPortable, "not portable"),
                    allocate(address, bytes, HOST)))
hipError_t hipHostFree(void *address) CALL_ON_DEVICE(release(address, HOST))

#if HIP_VERSION_MAJOR >= 7
typedef const void *HostSource;
#else
typedef void *HostSource;
#endif
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, HostSource from, size_t bytes, hipStream_t stream)
    CALL_ON_DEVICE(enqueue_copy(stream, to, selected, from, HOST, bytes))
hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t bytes, hipStream_t stream)
    CALL_ON_DEVICE(enqueue_copy(stream, to, HOST, from, selected, bytes))
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes, hipStream_t stream)
    CALL_ON_DEVICE(enqueue_copy(stream, to, selected, from, selected, bytes))
hipError_t hipMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t bytes,
                              hipStream_t stream)
    CALL_ON_DEVICE(enqueue_copy(stream, to, checked_device(target), from, checked_device(source), bytes))
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t bytes, hipStream_t stream)
    CALL_ON_DEVICE(enqueue_fill(stream, to, value, bytes))

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags)
    CALL_ON_DEVICE(create_stream((void **)stream, flags, hipStreamNonBlocking))
hipError_t hipStreamDestroy(hipStream_t stream) CALL_ON_DEVICE(destroy_stream(stream))
hipError_t hipStreamSynchronize(hipStream_t stream) CALL_ON_DEVICE(synchronize_stream(stream))
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags)
    CALL_ON_DEVICE(enqueue_wait(stream, event, flags))
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags)
    CALL_ON_DEVICE(create_event((void **)event, flags))
hipError_t hipEventDestroy(hipEvent_t event) CALL_ON_DEVICE(destroy_event(event))
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream)
    CALL_ON_DEVICE(record_event(event, stream))
hipError_t hipEventQuery(hipEvent_t event) CALL_ON_DEVICE(query_event(event))
hipError_t hipEventSynchronize(hipEvent_t event) CALL_ON_DEVICE(synchronize_event(event))
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end)
    CALL_ON_DEVICE(elapsed_time(milliseconds, start, end))

hipError_t hipDeviceSynchronize(void) CALL_ON_DEVICE(synchronize_device())
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *state)
    CALL(is_capturing(stream, (int *)state))
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *state,
                                      unsigned long long *id, hipGraph_t *graph,
                                      const hipGraphNode_t **nodes, size_t *count)
    CALL((REQUIRE(!nodes && !count, "nodes are not modelled"),
          describe_capture(stream, (int *)state, (uint64_t *)id, (void **)graph)))
#if HIP_VERSION_MAJOR >= 7
hipError_t hipUserObjectCreate(hipUserObject_t *object, void *data, hipHostFn_t destroy,
                               unsigned references, unsigned flags)
    CALL((REQUIRE(references == 1 && flags == hipUserObjectNoDestructorSync, "not modelled"),
          create_user_object((void **)object, data, destroy)))
hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                                    unsigned flags)
    CALL((REQUIRE(count == 1 && flags == hipGraphUserObjectMove, "not modelled"),
          move_user_object(graph, object)))
#endif
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode)
    CALL(exchange_capture_mode((int *)mode))

hipError_t hipModuleLoadData(hipModule_t *module, const void *image)
    CALL_ON_DEVICE(load_module((void **)module, image))
hipError_t hipModuleUnload(hipModule_t module) CALL_ON_DEVICE(unload_module(module))
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name)
    CALL_ON_DEVICE(get_function((void **)function, module, name, MAX_SHARED_MEMORY))
hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function)
    CALL_ON_DEVICE((REQUIRE(attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, "not modelled"),
                    SET(value, (int)checked_function(function, selected)->kernel->max_threads)))

#define LAUNCH(together) \
  &(Launch){stream, {gx, gy, gz}, {bx, by, bz}, .shared_memory = shared, .cooperative = together}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void **parameters, void **extra)
    CALL_ON_DEVICE((REQUIRE(!parameters, "HIP 5 takes arguments only in `extra`"),
                    launch_packed((Function *)function, LAUNCH(0), extra)))

#if HIP_VERSION_MAJOR >= 6
hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned gx, unsigned gy,
                                            unsigned gz, unsigned bx, unsigned by, unsigned bz,
                                            unsigned shared, hipStream_t stream, void **parameters)
    CALL_ON_DEVICE(enqueue_launch((Function *)function, LAUNCH(1), parameters))
#endif

int double_select_device(int device) CALL(SET(&selected, checked_device(device)))
