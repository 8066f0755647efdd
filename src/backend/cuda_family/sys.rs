//! Entry points whose parameters are the same in `cuda.h` and `hip_runtime_api.h`.
//!
//! Handles and device addresses are all pointer-sized. `tests/crates/doubles` checks every declaration in
//! the three `sys.rs` files against the vendors' headers.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::functions;

/// `CUDA_ERROR_OUT_OF_MEMORY`, `hipErrorOutOfMemory`
pub const OUT_OF_MEMORY: c_int = 2;
/// `CUDA_ERROR_NOT_READY`, `hipErrorNotReady`
pub const NOT_READY: c_int = 600;
/// `CU_MEMHOSTALLOC_PORTABLE`, `hipHostMallocPortable`
pub const PINNED_FOR_ALL_DEVICES: c_uint = 1;
/// `CU_STREAM_NON_BLOCKING`, `hipStreamNonBlocking`
pub const STREAM_NON_BLOCKING: c_uint = 1;
/// `CU_EVENT_DEFAULT`, `hipEventDefault`
pub const EVENT_DEFAULT: c_uint = 0;
/// `CU_EVENT_DISABLE_TIMING`, `hipEventDisableTiming`
pub const EVENT_UNTIMED: c_uint = 2;
/// `CU_STREAM_CAPTURE_MODE_RELAXED`, `hipStreamCaptureModeRelaxed`
pub const CAPTURE_RELAXED: c_int = 2;
/// `CU_STREAM_CAPTURE_STATUS_NONE`, `hipStreamCaptureStatusNone`
pub const NOT_CAPTURING: c_int = 0;
/// `CU_STREAM_CAPTURE_STATUS_ACTIVE`, `hipStreamCaptureStatusActive`
pub const CAPTURING: c_int = 1;
/// `CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK`, `HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK`
pub const FUNCTION_MAX_THREADS: c_int = 0;
/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`, `hipUserObjectNoDestructorSync`
pub const OBJECT_UNSYNCHRONIZED: c_uint = 1;
/// `CU_GRAPH_USER_OBJECT_MOVE`, `hipGraphUserObjectMove`
pub const MOVE_OBJECT: c_uint = 1;

functions! {
    /// The driver.
    Driver {
        init(flags: c_uint) = cuInit | hipInit;
        driver_version(version: *mut c_int) = cuDriverGetVersion | hipDriverGetVersion;
        device_count(count: *mut c_int) = cuDeviceGetCount | hipGetDeviceCount;
        device(device: *mut c_int, ordinal: c_int) = cuDeviceGet | hipDeviceGet;
        device_name(name: *mut c_char, len: c_int, device: c_int)
            = cuDeviceGetName | hipDeviceGetName;
        device_memory(bytes: *mut usize, device: c_int) = cuDeviceTotalMem_v2 | hipDeviceTotalMem;
        device_attribute(value: *mut c_int, attribute: c_int, device: c_int)
            = cuDeviceGetAttribute | hipDeviceGetAttribute;

        memory_info(free: *mut usize, total: *mut usize) = cuMemGetInfo_v2 | hipMemGetInfo;
        allocate(address: *mut *mut c_void, bytes: usize) = cuMemAlloc_v2 | hipMalloc;
        free(address: *mut c_void) = cuMemFree_v2 | hipFree;
        allocate_pinned(address: *mut *mut c_void, bytes: usize, flags: c_uint)
            = cuMemHostAlloc | hipHostMalloc;
        free_pinned(address: *mut c_void) = cuMemFreeHost | hipHostFree;
        upload(to: *mut c_void, from: *const c_void, bytes: usize, stream: *mut c_void)
            = cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync;
        download(to: *mut c_void, from: *const c_void, bytes: usize, stream: *mut c_void)
            = cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync;
        copy(to: *mut c_void, from: *const c_void, bytes: usize, stream: *mut c_void)
            = cuMemcpyDtoDAsync_v2 | hipMemcpyDtoDAsync;
        fill(to: *mut c_void, value: u8, bytes: usize, stream: *mut c_void)
            = cuMemsetD8Async | hipMemsetD8Async;

        create_stream(stream: *mut *mut c_void, flags: c_uint)
            = cuStreamCreate | hipStreamCreateWithFlags;
        destroy_stream(stream: *mut c_void) = cuStreamDestroy_v2 | hipStreamDestroy;
        synchronize_stream(stream: *mut c_void) = cuStreamSynchronize | hipStreamSynchronize;
        synchronize_device() = cuCtxSynchronize | hipDeviceSynchronize;
        wait_for_event(stream: *mut c_void, event: *mut c_void, flags: c_uint)
            = cuStreamWaitEvent | hipStreamWaitEvent;
        create_event(event: *mut *mut c_void, flags: c_uint)
            = cuEventCreate | hipEventCreateWithFlags;
        destroy_event(event: *mut c_void) = cuEventDestroy_v2 | hipEventDestroy;
        record_event(event: *mut c_void, stream: *mut c_void) = cuEventRecord | hipEventRecord;
        query_event(event: *mut c_void) = cuEventQuery | hipEventQuery;
        synchronize_event(event: *mut c_void) = cuEventSynchronize | hipEventSynchronize;
        elapsed_time(milliseconds: *mut f32, start: *mut c_void, end: *mut c_void)
            = cuEventElapsedTime_v2 | cuEventElapsedTime | hipEventElapsedTime;

        unload_module(module: *mut c_void) = cuModuleUnload | hipModuleUnload;
        function(function: *mut *mut c_void, module: *mut c_void, name: *const c_char)
            = cuModuleGetFunction | hipModuleGetFunction;
        function_attribute(value: *mut c_int, attribute: c_int, function: *mut c_void)
            = cuFuncGetAttribute | hipFuncGetAttribute;
        launch(
            function: *mut c_void, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_memory: c_uint,
            stream: *mut c_void, parameters: *mut *mut c_void, extra: *mut *mut c_void
        ) = cuLaunchKernel | hipModuleLaunchKernel;
    }

    /// Absent where nothing can be captured.
    Capture {
        status(stream: *mut c_void, status: *mut c_int) = cuStreamIsCapturing | hipStreamIsCapturing;
        exchange_mode(mode: *mut c_int)
            = cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode;
    }

    /// From CUDA 11.3.
    CaptureInfo {
        describe(
            stream: *mut c_void, status: *mut c_int, id: *mut u64, graph: *mut *mut c_void,
            last_nodes: *mut *const *mut c_void, last_node_count: *mut usize
        ) = cuStreamGetCaptureInfo_v2 | hipStreamGetCaptureInfo_v2;
    }

    /// From CUDA 11.3 and HIP 5.3.
    UserObjects {
        create(
            object: *mut *mut c_void, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void),
            references: c_uint, flags: c_uint
        ) = cuUserObjectCreate | hipUserObjectCreate;
        give_to_graph(graph: *mut c_void, object: *mut c_void, references: c_uint, flags: c_uint)
            = cuGraphRetainUserObject | hipGraphRetainUserObject;
    }

    /// Absent from the first releases of HIP 5.
    Cooperative {
        launch(
            function: *mut c_void, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_memory: c_uint,
            stream: *mut c_void, parameters: *mut *mut c_void
        ) = cuLaunchCooperativeKernel | hipModuleLaunchCooperativeKernel;
    }

    /// The run-time compiler.
    Compiler {
        create(
            program: *mut *mut c_void, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char
        ) = nvrtcCreateProgram | hiprtcCreateProgram;
        destroy(program: *mut *mut c_void) = nvrtcDestroyProgram | hiprtcDestroyProgram;
        compile(program: *mut c_void, option_count: c_int, options: *const *const c_char)
            = nvrtcCompileProgram | hiprtcCompileProgram;
        log_size(program: *mut c_void, bytes: *mut usize)
            = nvrtcGetProgramLogSize | hiprtcGetProgramLogSize;
        log(program: *mut c_void, log: *mut c_char) = nvrtcGetProgramLog | hiprtcGetProgramLog;
        code_size(program: *mut c_void, bytes: *mut usize) = nvrtcGetCUBINSize | hiprtcGetCodeSize;
        code(program: *mut c_void, code: *mut c_char) = nvrtcGetCUBIN | hiprtcGetCode;
    }
}
