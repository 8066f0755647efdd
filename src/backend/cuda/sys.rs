//! The parts of `cuda.h` and `nvrtc.h` that HIP does not share.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::functions;

pub const CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_int = 1;
pub const CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: c_int = 2;
pub const CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: c_int = 3;
pub const CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: c_int = 4;
pub const CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: c_int = 5;
pub const CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: c_int = 6;
pub const CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: c_int = 7;
pub const CU_DEVICE_ATTRIBUTE_WARP_SIZE: c_int = 10;
pub const CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: c_int = 12;
pub const CU_DEVICE_ATTRIBUTE_CLOCK_RATE: c_int = 13;
pub const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
pub const CU_DEVICE_ATTRIBUTE_INTEGRATED: c_int = 18;
pub const CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: c_int = 38;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub const CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;
pub const CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH: c_int = 120;

pub const CU_FUNC_ATTRIBUTE_PTX_VERSION: c_int = 5;
pub const CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub const CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: c_int = 14;

pub const CU_JIT_ERROR_LOG_BUFFER: c_int = 5;
pub const CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: c_int = 6;

pub const CU_LAUNCH_ATTRIBUTE_COOPERATIVE: c_int = 2;
pub const CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_int = 4;
pub const CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;
pub const CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION: c_int = 11;

pub const CU_LAUNCH_KERNEL_REQUIRED_BLOCK_DIM: c_uint = 1;

pub const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_int = 1;

pub const CU_TENSOR_MAP_DATA_TYPE_UINT8: c_int = 0;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT16: c_int = 1;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT32: c_int = 2;
pub const CU_TENSOR_MAP_DATA_TYPE_INT32: c_int = 3;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT64: c_int = 4;
pub const CU_TENSOR_MAP_DATA_TYPE_INT64: c_int = 5;
pub const CU_TENSOR_MAP_DATA_TYPE_FLOAT16: c_int = 6;
pub const CU_TENSOR_MAP_DATA_TYPE_FLOAT32: c_int = 7;
pub const CU_TENSOR_MAP_DATA_TYPE_FLOAT64: c_int = 8;
pub const CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: c_int = 9;
pub const CU_TENSOR_MAP_DATA_TYPE_TFLOAT32: c_int = 11;
pub const CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B: c_int = 14;

pub const CUDA_ERROR_STUB_LIBRARY: c_int = 34;

/// `CUlaunchAttribute`. Every value that we set is one integer or three.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: c_int,
    pub padding: c_int,
    pub value: [c_uint; 16],
}

/// `CUlaunchConfig`
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_memory: c_uint,
    pub stream: *mut c_void,
    pub attributes: *mut LaunchAttribute,
    pub attribute_count: c_uint,
}

functions! {
    /// In every driver.
    Driver {
        retain_primary_context(context: *mut *mut c_void, device: c_int) = cuDevicePrimaryCtxRetain;
        current_context(context: *mut *mut c_void) = cuCtxGetCurrent;
        set_context(context: *mut c_void) = cuCtxSetCurrent;
        push_context(context: *mut c_void) = cuCtxPushCurrent_v2;
        pop_context(context: *mut *mut c_void) = cuCtxPopCurrent_v2;
        copy_between(
            to: *mut c_void, to_context: *mut c_void, from: *const c_void,
            from_context: *mut c_void, bytes: usize, stream: *mut c_void
        ) = cuMemcpyPeerAsync;
        load_module(
            module: *mut *mut c_void, image: *const c_void, option_count: c_uint,
            options: *mut c_int, values: *mut *mut c_void
        ) = cuModuleLoadDataEx;
        set_function_attribute(function: *mut c_void, attribute: c_int, value: c_int)
            = cuFuncSetAttribute;
    }

    /// From CUDA 11.4.
    Graphs {
        begin_capture(stream: *mut c_void, mode: c_int) = cuStreamBeginCapture_v2;
        end_capture(stream: *mut c_void, graph: *mut *mut c_void) = cuStreamEndCapture;
        instantiate(executable: *mut *mut c_void, graph: *mut c_void, flags: u64)
            = cuGraphInstantiateWithFlags;
        destroy(graph: *mut c_void) = cuGraphDestroy;
        launch(executable: *mut c_void, stream: *mut c_void) = cuGraphLaunch;
        destroy_executable(executable: *mut c_void) = cuGraphExecDestroy;
    }

    /// From CUDA 12.
    TensorMaps {
        encode_tiled(
            map: *mut c_void, element: c_int, rank: u32, data: *mut c_void, shape: *const u64,
            strides: *const u64, tile: *const u32, steps: *const u32, interleave: c_int,
            swizzle: c_int, promotion: c_int, fill: c_int
        ) = cuTensorMapEncodeTiled;
    }

    /// From CUDA 11.8.
    Extended {
        launch(
            config: *const LaunchConfig, function: *mut c_void, parameters: *mut *mut c_void,
            extra: *mut *mut c_void
        ) = cuLaunchKernelEx;
    }

    /// From NVRTC 11.2.
    Compiler {
        version(major: *mut c_int, minor: *mut c_int) = nvrtcVersion;
        architecture_count(count: *mut c_int) = nvrtcGetNumSupportedArchs;
        architectures(architectures: *mut c_int) = nvrtcGetSupportedArchs;
        ptx_size(program: *mut c_void, bytes: *mut usize) = nvrtcGetPTXSize;
        ptx(program: *mut c_void, ptx: *mut c_char) = nvrtcGetPTX;
    }
}
