//! The parts of `hip_runtime_api.h` that CUDA does not share.
#![allow(non_upper_case_globals, reason = "the names are the header's")]

use std::ffi::{c_int, c_void};

use super::functions;

// Other attributes were renumbered between releases; these are the same in HIP 5, 6 and 7.
pub const hipDeviceAttributeClockRate: c_int = 5;
pub const hipDeviceAttributeIntegrated: c_int = 16;
pub const hipDeviceAttributeL2CacheSize: c_int = 19;
pub const hipDeviceAttributeMaxBlockDimX: c_int = 26;
pub const hipDeviceAttributeMaxBlockDimY: c_int = 27;
pub const hipDeviceAttributeMaxBlockDimZ: c_int = 28;
pub const hipDeviceAttributeMaxGridDimX: c_int = 29;
pub const hipDeviceAttributeMaxGridDimY: c_int = 30;
pub const hipDeviceAttributeMaxGridDimZ: c_int = 31;
pub const hipDeviceAttributeMaxThreadsPerBlock: c_int = 56;
pub const hipDeviceAttributeMultiprocessorCount: c_int = 63;
pub const hipDeviceAttributeMaxRegistersPerBlock: c_int = 71;
pub const hipDeviceAttributeMaxSharedMemoryPerBlock: c_int = 74;
pub const hipDeviceAttributeWarpSize: c_int = 87;

pub const HIP_LAUNCH_PARAM_BUFFER_POINTER: usize = 1;
pub const HIP_LAUNCH_PARAM_BUFFER_SIZE: usize = 2;
pub const HIP_LAUNCH_PARAM_END: usize = 3;

/// `hipDeviceProp_t`, of which only `gcnArchName` has no attribute to ask for instead.
#[repr(C, align(8))]
pub struct Properties<const BEFORE: usize, const AFTER: usize> {
    before: [u8; BEFORE],
    pub architecture: [u8; 256],
    after: [u8; AFTER],
}

impl<const BEFORE: usize, const AFTER: usize> Default for Properties<BEFORE, AFTER> {
    fn default() -> Self {
        Self { before: [0; BEFORE], architecture: [0; 256], after: [0; AFTER] }
    }
}

pub type Properties5 = Properties<396, 140>;
pub type Properties6 = Properties<1160, 56>;

functions! {
    /// In every release.
    Driver {
        runtime_version(version: *mut c_int) = hipRuntimeGetVersion;
        current_device(device: *mut c_int) = hipGetDevice;
        set_device(device: c_int) = hipSetDevice;
        copy_between(
            to: *mut c_void, to_device: c_int, from: *const c_void, from_device: c_int,
            bytes: usize, stream: *mut c_void
        ) = hipMemcpyPeerAsync;
        load_module(module: *mut *mut c_void, image: *const c_void) = hipModuleLoadData;
    }

    /// HIP 5.
    Describe5 {
        properties(properties: *mut Properties5, device: c_int) = hipGetDeviceProperties;
    }

    /// From HIP 6.
    Describe6 {
        properties(properties: *mut Properties6, device: c_int) = hipGetDevicePropertiesR0600;
    }
}
