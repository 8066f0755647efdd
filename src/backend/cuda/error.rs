//! The names of CUDA's, NVRTC's and cuBLAS's status codes.

use std::ffi::{c_char, c_int};

use super::sys;
use crate::backend::cuda_family::{Library, named_by, text_at};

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
    // SAFETY: that function has such a type.
    unsafe { named_by(library, "nvrtcGetErrorString", status) }
}

pub(super) fn blas_status(library: &Library, status: c_int) -> Option<String> {
    // SAFETY: that function has such a type.
    unsafe { named_by(library, "cublasGetStatusName", status) }
}
