//! Buffers, sub-allocated from large blocks since drivers allow only a few thousand allocations.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Mutex;

use ash::vk;
use gpu_allocator::vulkan::{
    Allocation, AllocationCreateDesc, AllocationScheme, Allocator, AllocatorCreateDesc,
};
use gpu_allocator::{AllocationSizes, MemoryLocation};

use super::device::{Adapter, Context};
use super::error::Check;
use crate::base::Once;
use crate::base::{Result, ensure, error, locked};
use crate::device::{ALLOCATION_ALIGNMENT, Address};

const FORCE_STAGING: &str = "PACKRT_TEST_VULKAN_STAGING";
/// Blocks start small, and double up to the largest.
const FIRST_BLOCK: u64 = 16 << 20;
const LARGEST_BLOCK: u64 = 256 << 20;

/// A device's memory.
pub(super) struct Heap {
    allocator: Mutex<Allocator>,
    /// By host address.
    pinned: Mutex<BTreeMap<usize, Buffer>>,
    placeholder: Once<Buffer>,
    force_staging: bool,
}

impl Heap {
    pub(super) fn new(adapter: &Adapter, device: &ash::Device) -> Result<Self> {
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: adapter.instance.clone(),
            device: device.clone(),
            physical_device: adapter.physical,
            debug_settings: Default::default(),
            buffer_device_address: false,
            allocation_sizes: AllocationSizes::new(FIRST_BLOCK, FIRST_BLOCK)
                .with_max_device_memblock_size(LARGEST_BLOCK)
                .with_max_host_memblock_size(LARGEST_BLOCK),
        });
        Ok(Self {
            allocator: allocator.check("creating an allocator")?.into(),
            pinned: Mutex::default(),
            placeholder: Once::new(),
            force_staging: std::env::var_os(FORCE_STAGING).is_some_and(|value| value == "1"),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Residence {
    Device,
    /// Mapped and coherent.
    Host,
}

/// A position in a buffer.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) buffer: vk::Buffer,
    pub(super) offset: u64,
}

/// What this back end's handles point to.
pub(super) struct Buffer {
    context: &'static Context,
    pub(super) raw: vk::Buffer,
    pub(super) size: usize,
    /// `None` if the application owns the buffer.
    allocation: Option<Allocation>,
}

impl Buffer {
    pub(super) fn new(
        context: &'static Context,
        size: usize,
        residence: Residence,
    ) -> Result<Self> {
        let (device, limit) = (&context.device, context.adapter.largest_buffer);
        ensure!(size as u64 <= limit, OUT_OF_MEMORY, "the largest buffer has {limit} bytes");
        let (location, role) = match residence {
            Residence::Device => (MemoryLocation::GpuOnly, vk::BufferUsageFlags::STORAGE_BUFFER),
            // This location is cached, and leaves the device's small mappable window alone.
            Residence::Host => (MemoryLocation::GpuToCpu, vk::BufferUsageFlags::UNIFORM_BUFFER),
        };
        let usage = role | vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(size.max(1) as u64).usage(usage);
        // SAFETY: the device is live, and the size is not zero.
        let raw = unsafe { device.create_buffer(&info, None) }.check("vkCreateBuffer")?;
        let request = AllocationCreateDesc {
            name: "",
            // SAFETY: the buffer is live.
            requirements: unsafe { device.get_buffer_memory_requirements(raw) },
            location,
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        };
        let allocation = locked(&context.heap.allocator).allocate(&request);
        let allocation = allocation.check("allocating memory").inspect_err(|_| {
            // SAFETY: nothing else knows the buffer.
            unsafe { device.destroy_buffer(raw, None) }
        })?;
        // SAFETY: the memory was allocated to this buffer's requirements.
        let bound =
            unsafe { device.bind_buffer_memory(raw, allocation.memory(), allocation.offset()) };
        let buffer = Self { context, raw, size, allocation: Some(allocation) };
        bound.check("vkBindBufferMemory").map(|()| buffer)
    }

    /// The first `size` bytes of a buffer that the application owns.
    pub(super) fn adopted(context: &'static Context, raw: vk::Buffer, size: usize) -> Self {
        Self { context, raw, size, allocation: None }
    }

    /// # Safety
    /// The handle is one of this back end, and lives for `'a`.
    pub(super) unsafe fn behind<'a>(address: Address) -> &'a Self {
        // SAFETY: this back end's handles point to a `Buffer`, and this one lives for `'a`.
        unsafe { &*address.handle.cast() }
    }

    pub(super) fn at(&self, offset: usize) -> Place {
        Place { buffer: self.raw, offset: offset as u64 }
    }

    pub(super) fn mapping(&self) -> Result<NonNull<u8>> {
        let mapping = self.allocation.as_ref().and_then(Allocation::mapped_ptr);
        mapping.map(NonNull::cast).ok_or_else(|| error!(RUNTIME, "the buffer is not mapped"))
    }

    /// The buffer's bytes, where the host reaches them coherently and with the properties `extra`.
    pub(super) fn direct_access(&self, extra: vk::MemoryPropertyFlags) -> Option<NonNull<u8>> {
        let allocation = self.allocation.as_ref().filter(|_| !self.context.heap.force_staging)?;
        let needed = vk::MemoryPropertyFlags::HOST_COHERENT | extra;
        let mapping = allocation.mapped_ptr()?.cast();
        allocation.memory_properties().contains(needed).then_some(mapping)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(allocation) = self.allocation.take() else { return };
        // SAFETY: owners keep a buffer until the work that uses it has run.
        unsafe { self.context.device.destroy_buffer(self.raw, None) };
        if let Err(error) = locked(&self.context.heap.allocator).free(allocation) {
            tracing::warn!(%error, "cannot free Vulkan memory");
        }
    }
}

impl Context {
    /// Zeroed host memory that copies need not stage.
    pub(super) fn pin(&'static self, bytes: usize) -> Result<NonNull<c_void>> {
        // A mapping may be less aligned than we promise.
        let buffer = Buffer::new(self, bytes + ALLOCATION_ALIGNMENT, Residence::Host)?;
        let mapping = buffer.mapping()?;
        let padding = mapping.addr().get().wrapping_neg() % ALLOCATION_ALIGNMENT;
        // SAFETY: the mapping covers the buffer, which has room for the padding.
        let start = unsafe {
            mapping.write_bytes(0, buffer.size);
            mapping.add(padding)
        };
        locked(&self.heap.pinned).insert(start.addr().get(), buffer);
        Ok(start.cast())
    }

    pub(super) fn unpin(&self, start: NonNull<c_void>) -> Result<()> {
        let buffer = locked(&self.heap.pinned).remove(&start.addr().get());
        buffer.map(drop).ok_or_else(|| error!(VALUE, "{start:?} is not pinned memory"))
    }

    /// Where a range of host memory is, if it is pinned.
    pub(super) fn find_pinned(&self, start: *const u8, bytes: usize) -> Option<Place> {
        let pinned = locked(&self.heap.pinned);
        let (_, buffer) = pinned.range(..=start.addr()).next_back()?;
        let offset = start.addr() - buffer.mapping().ok()?.addr().get();
        (offset + bytes <= buffer.size).then(|| buffer.at(offset))
    }

    /// What is bound in place of an empty tensor.
    pub(super) fn placeholder(&'static self) -> Result<&'static Buffer> {
        if let Some(buffer) = self.heap.placeholder.get() {
            return Ok(buffer);
        }
        let buffer = Buffer::new(self, ALLOCATION_ALIGNMENT, Residence::Device)?;
        Ok(self.heap.placeholder.get_or_init(|| buffer))
    }
}
