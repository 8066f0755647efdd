//! The code in `docs/gpu-back-ends.md`.

use std::ffi::c_void;

use packrt::{DataType, Device, Result, Stream, Tensor};

/// # Safety
/// The stream and the 1,024 floats at `data` belong to `device`, and outlive their use.
pub unsafe fn share(device: Device, stream: *mut c_void, data: *mut c_void) -> Result<Tensor> {
    // SAFETY: the device owns the stream, and the tensor reaches only those 1,024 floats.
    unsafe {
        Stream::from_native(device, stream)?.make_current()?;
        Tensor::from_raw_parts(data, 0, &[1024], None, DataType::F32, device, ())
    }
}
