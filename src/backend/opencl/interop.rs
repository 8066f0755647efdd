//! Sharing a context, queues and memory with the application's own OpenCL code.
//!
//! | Object | In | Out |
//! |---|---|---|
//! | `cl_context`, `cl_device_id` | [`adopt_device`] | [`context`], [`device_id`] |
//! | `cl_command_queue` | [`Stream::from_native`] | [`Stream::native_handle`] |
//! | `cl_mem`, SVM or USM pointer | [`adopt_memory`] | [`memory`] |
//!
//! The runtime retains each object that it adopts, so the application releases its own reference
//! when it likes. Handles that come out are lent: retain one to keep it beyond its source.
//!
//! [`Stream::from_native`]: crate::Stream::from_native
//! [`Stream::native_handle`]: crate::Stream::native_handle

use std::ffi::c_void;
use std::ptr::NonNull;

use super::device::OpenClDevice;
use super::memory::Memory;
use crate::base::SlowLock;
use crate::base::{Context, DataType, Device, DeviceKind, Result, ensure, error};
use crate::device::{self, Address, DeviceApi, DeviceState, MemoryKind};
use crate::tensor::Tensor;

/// Where a tensor's first element is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NativeMemory {
    /// [`Device`](MemoryKind::Device), [`Svm`](MemoryKind::Svm) or [`Usm`](MemoryKind::Usm).
    pub kind: MemoryKind,
    /// The `cl_mem`, or the pointer. It may be null if the tensor is empty.
    pub handle: *mut c_void,
    /// Bytes from the start of that memory.
    pub offset: usize,
}

fn backend(device: Device) -> Result<&'static OpenClDevice> {
    DeviceState::of(device)?.backend()
}

/// A device that works in the application's context, for the rest of the process's life.
///
/// It is numbered after those already known. The same pair always gives the same device.
///
/// # Safety
/// `context` is null or a live `cl_context`.
///
/// # Errors
/// If the context is null, `device_id` is not one of its devices, or the driver fails.
pub unsafe fn adopt_device(context: *mut c_void, device_id: *mut c_void) -> Result<Device> {
    static ADOPTING: SlowLock = SlowLock::new();
    ensure!(!context.is_null(), VALUE, "adopt_device: expected a cl_context, got null");
    let _alone = ADOPTING.lock();
    let mut known = device::list(DeviceKind::OPENCL).unwrap_or_default().into_iter();
    if let Some(same) =
        known.find(|known| backend(*known).is_ok_and(|own| own.is(context, device_id)))
    {
        return Ok(same);
    }
    // SAFETY: `context` is null or live, and null was refused above.
    let adopted = unsafe { OpenClDevice::adopt(context, device_id) }.context(|| "adopt_device")?;
    device::register(DeviceKind::OPENCL, adopted)
}

/// The device's `cl_context`, which is valid for the rest of the process's life.
///
/// # Errors
/// If the device is absent or not an OpenCL one, or its context cannot be created.
pub fn context(device: Device) -> Result<*mut c_void> {
    Ok(backend(device)?.context()?.raw())
}

/// The device's `cl_device_id`.
///
/// # Errors
/// If the device is absent or not an OpenCL one.
pub fn device_id(device: Device) -> Result<*mut c_void> {
    Ok(backend(device)?.id.raw())
}

/// A compact tensor at the start of the application's memory, without a copy.
///
/// `handle` is a `cl_mem` for [`MemoryKind::Device`], which is retained, or else an SVM or USM
/// pointer, which stays the application's to free. `owner` is dropped once the tensor, its views
/// and the work enqueued on them are gone.
///
/// # Safety
/// `handle` is null or live memory of `kind`. A pointer belongs to the device's context, is aligned
/// to 64 bytes, covers the tensor, and stays valid while `owner` lives.
///
/// # Errors
/// If `handle` is null, the device lacks that kind of memory, or a `cl_mem` is too small or belongs
/// to another context.
pub unsafe fn adopt_memory(
    device: Device,
    kind: MemoryKind,
    handle: *mut c_void,
    shape: &[usize],
    dtype: DataType,
    owner: impl Send + Sync + 'static,
) -> Result<Tensor> {
    let wrap = |bytes| {
        let own = backend(device)?;
        let kinds = &own.info().memory_kinds;
        ensure!(
            kind != MemoryKind::Pinned && kinds.contains(&kind),
            UNSUPPORTED,
            "{device} cannot adopt {kind:?} memory"
        );
        let handle =
            NonNull::new(handle).ok_or_else(|| error!(VALUE, "expected memory, got null"))?;
        // SAFETY: `handle` is not null, so it is live memory of `kind`. A pointer is of this
        // context, and `owner`, which is kept with `memory`, keeps it valid.
        let memory = unsafe { Memory::adopt(own.context()?, kind, handle, bytes) }?;
        Ok((memory.handle(), (memory, owner)))
    };
    // SAFETY: the handle is the back end's, covers the tensor, and lives as long as its keeper.
    unsafe { Tensor::over_handle(device, shape, dtype, wrap) }.context(|| "adopt_memory")
}

/// The memory behind a tensor, which is valid while the tensor lives.
///
/// # Errors
/// If the tensor is not on an OpenCL device.
pub fn memory(tensor: &Tensor) -> Result<NativeMemory> {
    backend(tensor.device())?;
    let Address { handle, offset } = tensor.as_ref().address();
    let (kind, handle) = match handle.is_null() {
        true => (MemoryKind::Device, handle),
        // SAFETY: the tensor is this back end's, and keeps its handle alive.
        false => unsafe { Memory::behind(handle) }.native(),
    };
    Ok(NativeMemory { kind, handle, offset })
}
