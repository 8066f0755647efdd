/* A CUDA driver and runtime that do nothing, so that only the caller's own time is left.
 *
 * It defines the calls that have results. benches/run adds an empty one for every other name that
 * packrt or TVM asks for.
 */
#include <stddef.h>

static char context[1], object[1];
static _Thread_local void *current;
static _Thread_local int ordinal;

#define SET(place, value) { return *(place) = (value), 0; }

int cuDriverGetVersion(int *version) SET(version, 13000)
int cuDeviceGetCount(int *count) SET(count, 1)
int cuDeviceGet(int *device) SET(device, 0)
int cuDeviceGetAttribute(int *value) SET(value, 1024)
int cuFuncGetAttribute(int *value) SET(value, 1024)
int cuDevicePrimaryCtxRetain(void **retained) SET(retained, context)
int cuCtxGetCurrent(void **found) SET(found, current)
int cuCtxSetCurrent(void *chosen) SET(&current, chosen)
int cuMemAlloc_v2(size_t *address) SET(address, (size_t)1 << 40)
int cuStreamCreate(void **stream) SET(stream, object)
int cuStreamIsCapturing(void *stream, int *status) SET(status, 0)
int cuModuleLoadData(void **module) SET(module, object)
int cuModuleLoadDataEx(void **module) SET(module, object)
int cuModuleGetFunction(void **function) SET(function, object)
int cudaGetDevice(int *device) SET(device, ordinal)
int cudaSetDevice(int device) SET(&ordinal, device)
int cudaGetDeviceCount(int *count) SET(count, 1)
