//! The names of CUDA's and NVRTC's status codes.

use std::ffi::{c_char, c_int};

use super::sys;
use crate::backend::cuda_family::{Library, text_at};

pub(super) fn driver_status(library: &Library, status: c_int) -> Option<String> {
    // The toolkit's link-time stub fails every call, this one included.
    if status == sys::CUDA_ERROR_STUB_LIBRARY {
        return Some("CUDA_ERROR_STUB_LIBRARY".into());
    }
    type GetName = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let mut name = std::ptr::null();
    // SAFETY: that is the function's type, and it leaves null or a static string in `name`.
    unsafe {
        library.find::<GetName>(&["cuGetErrorName"]).ok()?.1(status, &mut name);
        text_at(name)
    }
}

pub(super) fn compiler_status(library: &Library, status: c_int) -> Option<String> {
    type GetName = unsafe extern "C" fn(c_int) -> *const c_char;
    // SAFETY: that is the function's type, and it returns a static string.
    unsafe { text_at(library.find::<GetName>(&["nvrtcGetErrorString"]).ok()?.1(status)) }
}
