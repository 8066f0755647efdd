//! DLPack in Python: capsules, the array API's methods, and the C exchange table.

pub mod exchange;
pub mod export;
pub mod import;

use std::ffi::CStr;

use packrt::dlpack_rs::ffi::{
    DLManagedTensorVersioned, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION, DLPackVersion,
};

const VERSION: DLPackVersion =
    DLPackVersion { major: DLPACK_MAJOR_VERSION, minor: DLPACK_MINOR_VERSION };

/// The names of capsules that nobody has consumed yet.
const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";

/// # Safety
/// `managed` is live, is ours to release, and is not used again.
pub unsafe fn release(managed: *mut DLManagedTensorVersioned) {
    // SAFETY: the structure is live and ours, and every version keeps the deleter in this place.
    unsafe { (*managed).deleter.map(|deleter| deleter(managed)) };
}
