//! The names of HIP's and hiprtc's status codes.

use std::ffi::c_int;

use crate::backend::cuda_family::{Library, named_by};

pub(super) fn driver_status(library: &Library, status: c_int) -> Option<String> {
    // SAFETY: those are the functions' types, and the name is a static string.
    unsafe {
        // HIP also keeps the failure for the thread, where the application would take it for its own.
        library.find::<unsafe extern "C" fn() -> c_int>(&["hipGetLastError"]).ok()?.1();
        named_by(library, "hipGetErrorName", status)
    }
}

pub(super) fn compiler_status(library: &Library, status: c_int) -> Option<String> {
    // SAFETY: that is the function's type, and it returns a static string.
    unsafe { named_by(library, "hiprtcGetErrorString", status) }
}
