//! DLPack in Python: capsules, the array API's methods, and the C exchange table.

pub mod exchange;
pub mod export;
pub mod import;

use std::ffi::{CStr, c_void};

pub const VERSION: Version = Version { major: 1, minor: 3 };
pub const FLAG_COPIED: u64 = 2;

/// The names of capsules that nobody has consumed yet.
const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";

#[repr(C)]
pub struct Version {
    major: u32,
    minor: u32,
}

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RawTensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: u32,
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Managed {
    pub version: Version,
    pub manager: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: RawTensor,
}

/// `DLManagedTensor`.
#[repr(C)]
struct LegacyManaged {
    tensor: RawTensor,
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

const _: () = assert!(size_of::<Managed>() == 80 && size_of::<LegacyManaged>() == 64);

/// # Safety
/// `managed` is live, is ours to release, and is not used again.
pub unsafe fn release(managed: *mut Managed) {
    // SAFETY: the caller's contract; every version keeps the deleter in this place.
    unsafe { (*managed).deleter.map(|deleter| deleter(managed)) };
}
