//! Sharing a device, its queue and buffers with the application's own Vulkan code.
//!
//! | Object | In | Out |
//! |---|---|---|
//! | `VkInstance`, `VkPhysicalDevice`, `VkDevice`, `VkQueue` | [`adopt_device`] | [`handles`] |
//! | `VkBuffer` | [`adopt_buffer`] | [`buffer`] |
//!
//! Vulkan counts no references, so whoever created an object destroys it. The application submits
//! its own work through [`with_queue`].

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use ash::vk::{self, Handle};

use super::device::{Adapter, Context, VulkanDevice};
use super::driver;
use super::memory::Buffer;
use super::stream::Timeline;
use crate::backend::own;
use crate::base::SlowLock;
use crate::base::{Context as _, DataType, Device, DeviceKind, Result, ensure, locked};
use crate::device::stream::Stream;
use crate::device::{self, DeviceState};
use crate::tensor::Tensor;

/// The Vulkan objects behind a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Handles {
    /// The `VkInstance`.
    pub instance: *mut c_void,
    /// The `VkPhysicalDevice`.
    pub physical_device: *mut c_void,
    /// The `VkDevice`.
    pub device: *mut c_void,
    /// The `VkQueue` that all the device's streams use.
    pub queue: *mut c_void,
    /// The index of that queue's family.
    pub queue_family: u32,
}

impl Handles {
    /// The application's objects, for [`adopt_device`].
    pub fn new(
        instance: *mut c_void,
        physical_device: *mut c_void,
        device: *mut c_void,
        queue: *mut c_void,
        queue_family: u32,
    ) -> Self {
        Self { instance, physical_device, device, queue, queue_family }
    }

    fn of(context: &Context) -> Self {
        Self {
            instance: pointer(context.adapter.instance.handle()),
            physical_device: pointer(context.adapter.physical),
            device: pointer(context.device.handle()),
            queue: pointer(context.queue_handle),
            queue_family: context.adapter.family,
        }
    }
}

/// Where a tensor's first element is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NativeBuffer {
    /// The `VkBuffer`, usable for storage and transfers. It may be null if the tensor is empty.
    pub handle: u64,
    /// Bytes from the start of that buffer.
    pub offset: usize,
}

fn pointer(handle: impl Handle) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(handle.as_raw() as usize)
}

fn typed<T: Handle>(pointer: *mut c_void) -> T {
    T::from_raw(pointer.expose_provenance() as u64)
}

fn backend(device: Device) -> Result<&'static VulkanDevice> {
    DeviceState::of(device)?.backend()
}

/// A device that works on the application's `VkDevice` and `VkQueue`.
///
/// It is numbered after those already known. The same handles always give the same device.
///
/// # Safety
/// The objects belong together, come from the system's loader, and are never destroyed. The instance
/// is for Vulkan 1.2 or later, or for 1.1 if the loader or the device has no more. The device has the
/// features of the shaders that will run turned on. From now on the queue is only used within [`with_queue`].
///
/// # Errors
/// If a handle is null, the device is older than Vulkan 1.1, or the queue cannot compute.
pub unsafe fn adopt_device(handles: Handles) -> Result<Device> {
    static ADOPTING: SlowLock = SlowLock::new();
    let Handles { instance, physical_device, device, queue, queue_family } = handles;
    ensure!(
        [instance, physical_device, device, queue].iter().all(|handle| !handle.is_null()),
        VALUE,
        "adopt_device: expected no null handle, got {handles:?}"
    );
    let _alone = ADOPTING.lock();
    let is_same = |known: &Device| {
        let context = backend(*known).ok().and_then(|known| known.context.get());
        matches!(context, Some(Ok(context)) if Handles::of(context) == handles)
    };
    if let Some(same) =
        device::list(DeviceKind::VULKAN).unwrap_or_default().into_iter().find(is_same)
    {
        return Ok(same);
    }
    // SAFETY: no handle is null, and the application vouches that they belong together, come from
    // the loader that `entry` opens, are for a recent enough release, and are never destroyed.
    let adopt = || unsafe {
        let instance = ash::Instance::load(driver::entry()?.static_fn(), typed(instance));
        let device = ash::Device::load(instance.fp_v1_0(), typed(device));
        let adapter = Adapter::new(instance, typed(physical_device), Some(queue_family))?;
        Context::new(adapter, device, typed(queue))
    };
    device::register(DeviceKind::VULKAN, VulkanDevice::opened(adopt().context(|| "adopt_device")?))
}

/// The objects behind a device, which are valid for the rest of the process's life.
///
/// # Errors
/// If the device is absent or not a Vulkan one, or cannot be opened.
pub fn handles(device: Device) -> Result<Handles> {
    Ok(Handles::of(backend(device)?.context()?))
}

/// Lends the `VkQueue` to `submit`, whose submissions take their place in `stream`.
///
/// They should begin with a barrier against the earlier work; later work has its own, and a wait
/// for the stream covers them. `submit` must not call this crate, since the queue is locked.
///
/// # Errors
/// If the stream is not a Vulkan one, or its earlier work cannot be submitted.
pub fn with_queue<T>(stream: &Stream, submit: impl FnOnce(*mut c_void) -> T) -> Result<T> {
    let context = backend(stream.device())?.context()?;
    stream.enqueue("lending the queue", |api| {
        let timeline = own::<Timeline>(api)?;
        timeline.flush()?;
        let result = submit(pointer(*locked(&context.queue)));
        // The next batch's fence follows everything that was submitted before it.
        timeline.extend(|_| Ok(())).map(|()| result)
    })
}

/// A compact tensor at the start of the application's `VkBuffer`, without a copy.
///
/// `owner` is dropped once the tensor, its views and the work enqueued on them are gone. That is
/// when the buffer may be destroyed.
///
/// # Safety
/// `buffer` is null, or is this device's, covers the tensor, is bound to memory, and stays valid
/// while `owner` lives. It has the usages `STORAGE_BUFFER`, `TRANSFER_SRC` and `TRANSFER_DST`, and
/// the queue's family may use it. It is not copied to another tensor that wraps the same bytes.
///
/// # Errors
/// If `buffer` is null, the size overflows, or the device is not a Vulkan one.
pub unsafe fn adopt_buffer(
    device: Device,
    buffer: u64,
    shape: &[usize],
    dtype: DataType,
    owner: impl Send + Sync + 'static,
) -> Result<Tensor> {
    let wrap = |bytes| {
        ensure!(buffer != 0, VALUE, "expected a VkBuffer, got null");
        let context = backend(device)?.context()?;
        let buffer = Arc::new(Buffer::adopted(context, vk::Buffer::from_raw(buffer), bytes));
        Ok((NonNull::from(&*buffer).cast(), (buffer, owner)))
    };
    // SAFETY: the handle is the back end's, covers the tensor, and lives as long as its keeper.
    unsafe { Tensor::over_handle(device, shape, dtype, wrap) }.context(|| "adopt_buffer")
}

/// The buffer behind a tensor, which is valid while the tensor lives.
///
/// # Errors
/// If the tensor is not on a Vulkan device.
pub fn buffer(tensor: &Tensor) -> Result<NativeBuffer> {
    backend(tensor.device())?;
    let address = tensor.as_ref().address();
    // SAFETY: the tensor is this back end's, and keeps its handle alive.
    let raw = (!address.handle.is_null()).then(|| unsafe { Buffer::behind(address) }.raw);
    Ok(NativeBuffer { handle: raw.unwrap_or_default().as_raw(), offset: address.offset })
}
