/* The CUDA driver. cuda.h checks each signature, and renames each function as it does for users.
 *
 * Device 0 has compute capability 8.0, or $DOUBLE_CAPABILITY. Device 1 has 10.0, and clusters.
 * With -DAS_CUDA_11 this is a driver from before clusters and cuLaunchKernelEx.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum { MAX_CONTEXT_DEPTH = 8 };
#ifdef AS_CUDA_11
enum { VERSION = 11040 };
#undef cuEventElapsedTime
#else
enum { VERSION = CUDA_VERSION };
#endif

struct CUctx_st {
  int device;
  bool retained;
};

static struct CUctx_st contexts[DEVICES] = {{0, false}, {1, false}};
static _Thread_local CUcontext stack[MAX_CONTEXT_DEPTH];
static _Thread_local int depth;

#define HERE current_device()
#define POINTER(address) ((void *)(uintptr_t)(address))

int current_device(void) { return depth ? stack[depth - 1]->device : -1; }

static int device_of(CUcontext context) {
  REQUIRE(context >= contexts && context < contexts + DEVICES && context->retained,
          "%p is not a retained context", (void *)context);
  return context->device;
}

static int capability(int device) {
  if (checked_device(device) == 1) return VERSION < 12000 ? 86 : 100;
  return getenv("DOUBLE_CAPABILITY") ? atoi(getenv("DOUBLE_CAPABILITY")) : 80;
}

static int max_shared_memory(void) {
  return (capability(0) == 90 ? 227 : capability(0) == 75 ? 64 : 96) << 10;
}

static int device_attribute(int *value, CUdevice_attribute attribute, int device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return SET(value, MAX_THREADS);
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return SET(value, MAX_THREADS);
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return SET(value, 512);
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return SET(value, 64);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return SET(value, INT32_MAX);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return SET(value, 65535);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return SET(value, 65534);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return SET(value, max_shared_memory());
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return SET(value, 32768);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return SET(value, 32);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return SET(value, 7);
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return SET(value, 1500000);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return SET(value, 4 << 20);
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return SET(value, checked_device(device) == 1);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return SET(value, capability(device) / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return SET(value, capability(device) % 10);
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
      return VERSION < 11080 ? CUDA_ERROR_INVALID_VALUE : SET(value, capability(device) >= 90);
    default: misuse("the attribute %d is not modelled", attribute);
  }
}

static int push_context(CUcontext context) {
  device_of(context);
  REQUIRE(depth < MAX_CONTEXT_DEPTH, "contexts are pushed and never popped");
  return SET(&stack[depth++], context);
}

static int set_context(CUcontext context) {
  if (depth) depth--;
  return context ? push_context(context) : 0;
}

static int pop_context(CUcontext *context) {
  REQUIRE(depth > 0, "no context is current");
  return SET(context, stack[--depth]);
}

static int load_with_log(CUmodule *module, const void *image, unsigned count,
                         const CUjit_option *options, void **values) {
  char *log = NULL;
  size_t size = 0;
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER) log = values[i];
    else if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) size = (uintptr_t)values[i];
    else misuse("the option %d is not modelled", options[i]);
  }
  int status = load_module((void **)module, image);
  if (status && log) snprintf(log, size, "fatal: missing .version directive");
  return status;
}

static int get_attribute(int *value, CUfunction_attribute attribute, const Function *function) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
    return SET(value, (int)function->kernel->max_threads);
  if (attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION)
    return SET(value, getenv("DOUBLE_PTX_VERSION") ? atoi(getenv("DOUBLE_PTX_VERSION")) : 90);
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "not modelled");
  return SET(value, function->max_shared_memory);
}

static int set_attribute(Function *function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
    return SET(&function->large_clusters, value);
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "not modelled");
  if (value > max_shared_memory()) return CUDA_ERROR_INVALID_VALUE;
  return SET(&function->max_shared_memory, value);
}

CUresult cuGetErrorName(CUresult status, const char **name) {
  return (*name = status_name(status)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* NVRTC asks any driver that it finds for a private table, and crashes if it cannot ask. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
  (void)table, (void)id;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuInit(unsigned flags) CALL(initialise(flags))
CUresult cuDriverGetVersion(int *version) CALL(SET(version, VERSION))
CUresult cuDeviceGetCount(int *count) CALL(SET(count, DEVICES))
CUresult cuDeviceGet(CUdevice *device, int ordinal) CALL(SET(device, checked_device(ordinal)))
CUresult cuDeviceGetName(char *name, int len, CUdevice device) CALL(device_name(name, len, device))
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
    CALL((checked_device(device), SET(bytes, DEVICE_MEMORY)))
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
    CALL(device_attribute(value, attribute, device))

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
    CALL((contexts[checked_device(device)].retained = true, SET(context, &contexts[device])))
CUresult cuCtxGetCurrent(CUcontext *context) CALL(SET(context, depth ? stack[depth - 1] : NULL))
CUresult cuCtxSetCurrent(CUcontext context) CALL(set_context(context))
CUresult cuCtxSynchronize(void) CALL_ON_DEVICE(synchronize_device())
CUresult cuCtxPushCurrent(CUcontext context) CALL(push_context(context))
CUresult cuCtxPopCurrent(CUcontext *context) CALL(pop_context(context))

CUresult cuMemGetInfo(size_t *left, size_t *total)
    CALL_ON_DEVICE((*total = DEVICE_MEMORY, SET(left, free_memory(HERE))))
CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
    CALL_ON_DEVICE(allocate((void **)address, bytes, HERE))
CUresult cuMemFree(CUdeviceptr address) CALL_ON_DEVICE(release(POINTER(address), HERE))
CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags)
    CALL_ON_DEVICE((REQUIRE(flags == CU_MEMHOSTALLOC_PORTABLE, "not portable"),
                    allocate(address, bytes, HOST)))
CUresult cuMemFreeHost(void *address) CALL_ON_DEVICE(release(address, HOST))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
    CALL_ON_DEVICE(enqueue_copy(stream, POINTER(to), HERE, from, HOST, bytes))
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
    CALL_ON_DEVICE(enqueue_copy(stream, to, HOST, POINTER(from), HERE, bytes))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
    CALL_ON_DEVICE(enqueue_copy(stream, POINTER(to), HERE, POINTER(from), HERE, bytes))
CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source,
                           size_t bytes, CUstream stream)
    CALL_ON_DEVICE(enqueue_copy(stream, POINTER(to), device_of(target), POINTER(from),
                                device_of(source), bytes))
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream)
    CALL_ON_DEVICE(enqueue_fill(stream, POINTER(to), value, bytes))

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
    CALL_ON_DEVICE(create_stream((void **)stream, flags, CU_STREAM_NON_BLOCKING))
CUresult cuStreamDestroy(CUstream stream) CALL_ON_DEVICE(destroy_stream(stream))
CUresult cuStreamSynchronize(CUstream stream) CALL_ON_DEVICE(synchronize_stream(stream))
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
    CALL_ON_DEVICE(enqueue_wait(stream, event, flags))
CUresult cuEventCreate(CUevent *event, unsigned flags)
    CALL_ON_DEVICE(create_event((void **)event, flags))
CUresult cuEventDestroy(CUevent event) CALL_ON_DEVICE(destroy_event(event))
CUresult cuEventRecord(CUevent event, CUstream stream) CALL_ON_DEVICE(record_event(event, stream))
CUresult cuEventQuery(CUevent event) CALL_ON_DEVICE(query_event(event))
CUresult cuEventSynchronize(CUevent event) CALL_ON_DEVICE(synchronize_event(event))
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
    CALL_ON_DEVICE(elapsed_time(milliseconds, start, end))

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *state)
    CALL(is_capturing(stream, (int *)state))
/* Drivers keep this form, which cuda.h now declares only for their own use. */
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *state, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **nodes, size_t *count)
    CALL((REQUIRE(!nodes && !count, "nodes are not modelled"),
          describe_capture(stream, (int *)state, id, (void **)graph)))
CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned references,
                            unsigned flags)
    CALL((REQUIRE(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, "the flags are %u", flags),
          REQUIRE(references == 1, "not modelled"), create_user_object((void **)object, data, destroy)))
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags)
    CALL((REQUIRE(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, "not modelled"),
          move_user_object(graph, object)))
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
    CALL(exchange_capture_mode((int *)mode))
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
    CALL_ON_DEVICE(begin_capture(stream, (int)mode))
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
    CALL_ON_DEVICE(end_capture(stream, (void **)graph))
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags)
    CALL_ON_DEVICE((REQUIRE(!flags, "flags are not modelled"), copy_graph((void **)executable, graph)))
CUresult cuGraphDestroy(CUgraph graph) CALL(destroy_graph(graph))
CUresult cuGraphExecDestroy(CUgraphExec executable) CALL(destroy_graph(executable))
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream)
    CALL_ON_DEVICE(launch_graph(executable, stream))

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values)
    CALL_ON_DEVICE(load_with_log(module, image, count, options, values))
CUresult cuModuleUnload(CUmodule module) CALL_ON_DEVICE(unload_module(module))
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
    CALL_ON_DEVICE(get_function((void **)function, module, name, DEFAULT_SHARED_MEMORY))
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function)
    CALL_ON_DEVICE(get_attribute(value, attribute, checked_function(function, HERE)))
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
    CALL_ON_DEVICE(set_attribute(checked_function(function, HERE), attribute, value))

#define LAUNCH(together) \
  &(Launch){stream, {gx, gy, gz}, {bx, by, bz}, .shared_memory = shared, .cooperative = together}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void **parameters, void **extra)
    CALL_ON_DEVICE((REQUIRE(!extra, "`extra` is not modelled"),
                    enqueue_launch((Function *)function, LAUNCH(0), parameters)))
CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz,
                                   unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                   CUstream stream, void **parameters)
    CALL_ON_DEVICE(enqueue_launch((Function *)function, LAUNCH(1), parameters))

#ifndef AS_CUDA_11
static void set_cluster(unsigned to[3], unsigned x, unsigned y, unsigned z, const Launch *launch,
                        const Function *function) {
  const unsigned *grid = launch->grid;
  REQUIRE(!(grid[0] % x || grid[1] % y || grid[2] % z), "the grid has a partial cluster");
  REQUIRE(x * y * z <= 8 || function->large_clusters, "a large cluster needs an opt-in");
  to[0] = x, to[1] = y, to[2] = z;
}

static int launch_extended(const CUlaunchConfig *config, const Function *function, void **parameters) {
  Launch launch = {config->hStream,
                   {config->gridDimX, config->gridDimY, config->gridDimZ},
                   {config->blockDimX, config->blockDimY, config->blockDimZ},
                   .shared_memory = config->sharedMemBytes};
  for (unsigned i = 0; i < config->numAttrs; i++) {
    CUlaunchAttributeValue value = config->attrs[i].value;
    CUlaunchAttributeID id = config->attrs[i].id;
    REQUIRE(id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE || capability(HERE) >= 90, "needs sm_90");
    switch (id) {
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: launch.cooperative = (unsigned)value.cooperative; break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        launch.programmatic = (unsigned)value.programmaticStreamSerializationAllowed;
        break;
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        set_cluster(launch.cluster, value.clusterDim.x, value.clusterDim.y, value.clusterDim.z,
                    &launch, function);
        break;
      case CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION:
        set_cluster(launch.preferred_cluster, value.preferredClusterDim.x,
                    value.preferredClusterDim.y, value.preferredClusterDim.z, &launch, function);
        break;
      default: misuse("the launch attribute %d is not modelled", id);
    }
  }
  return enqueue_launch(function, &launch, parameters);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra)
    CALL_ON_DEVICE((REQUIRE(!extra, "`extra` is not modelled"),
                    launch_extended(config, (Function *)function, parameters)))

/* The double's own layout: the type, the swizzle, then each axis's extent, stride and tile. */
static cuuint64_t last_map[16];

static int encode(cuuint64_t *map, int type, unsigned rank, void *data, const cuuint64_t *shape,
                  const cuuint64_t *strides, const cuuint32_t *tile, int swizzle) {
  REQUIRE((uintptr_t)map % 64 == 0 && rank < 5 && capability(HERE) >= 90, "the map is not valid");
  backing(data, rank > 1 ? shape[rank - 1] * strides[rank - 2] : 0, HERE);
  cuuint64_t words[16] = {(unsigned)type, (unsigned)swizzle};
  for (unsigned i = 0; i < rank; i++) {
    if (tile[i] > 256 || (i && strides[i - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
    words[2 + 3 * i] = shape[i], words[3 + 3 * i] = i ? strides[i - 1] : 0, words[4 + 3 * i] = tile[i];
  }
  memcpy(map, memcpy(last_map, words, sizeof words), sizeof words);
  return 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *data, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *tile, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
    CALL_ON_DEVICE((REQUIRE(steps[0] == 1 && !interleave && !promotion && !fill, "not modelled"),
                    encode((cuuint64_t *)map, type, rank, data, shape, strides, tile, swizzle)))

int double_last_map(cuuint64_t *words) CALL((memcpy(words, last_map, sizeof last_map), 0))
#endif

/* What the CUDA runtime does for an application that selects a device. */
int double_select_device(int device)
    CALL((contexts[checked_device(device)].retained = true, push_context(&contexts[device])))
