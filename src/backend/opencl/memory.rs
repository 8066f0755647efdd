//! Buffers, shared pointers and pinned host memory.

use std::ffi::c_void;
use std::ptr::{NonNull, null, null_mut};
use std::sync::{Arc, Weak};

use super::device::Context;
use super::driver::{self as cl, Handle, Owned, Usm, query};
use super::stream::CommandQueue;
use crate::base::{Result, ensure, error, locked};
use crate::device::{ALLOCATION_ALIGNMENT, Address, MemoryKind, StreamApi};

/// How a pointer into shared memory is used.
#[derive(Clone, Copy)]
pub(super) enum Sharing {
    Svm,
    Usm(Usm),
}

/// An [`Address`] in the driver's terms.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Buffer(Handle, usize),
    Pointer(Sharing, *mut c_void),
}

impl Place {
    /// # Safety
    /// The handle is a live one of this back end.
    pub(super) unsafe fn of(address: Address) -> Self {
        // SAFETY: a live handle of this back end points to a `Memory`, borrowed only for this call.
        match &unsafe { Memory::behind(address.handle) }.backing {
            Backing::Buffer(buffer) => Self::Buffer(buffer.raw(), address.offset),
            Backing::Pointer(sharing, start) => {
                Self::Pointer(*sharing, start.advance(address.offset).pointer().cast())
            }
        }
    }
}

enum Backing {
    Buffer(Owned),
    /// The application frees it.
    Pointer(Sharing, Address),
}

/// What this back end's handles point to.
pub(super) struct Memory {
    backing: Backing,
    context: Arc<Context>,
}

impl Memory {
    pub(super) fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Arc<Self>> {
        Ok(Self::enrol(context, Backing::Buffer(buffer(context, cl::CL_MEM_READ_WRITE, bytes)?)))
    }

    /// Wraps the application's memory, of which a tensor uses the bytes before `end`.
    ///
    /// # Safety
    /// `native` is live memory of `kind`. A pointer belongs to `context`, and outlives the result.
    pub(super) unsafe fn adopt(
        context: &Arc<Context>,
        kind: MemoryKind,
        native: NonNull<c_void>,
        end: usize,
    ) -> Result<Arc<Self>> {
        let raw = native.as_ptr();
        let start = Address { handle: raw, offset: 0 };
        let backing = match kind {
            MemoryKind::Svm => Backing::Pointer(Sharing::Svm, start),
            MemoryKind::Usm => Backing::Pointer(Sharing::Usm(context.usm()?), start),
            // SAFETY: memory that is neither SVM nor USM is a `cl_mem`, and `native` is live.
            _ => Backing::Buffer(unsafe { retain_buffer(context, raw, end) }?),
        };
        Ok(Self::enrol(context, backing))
    }

    /// The context's record of this memory, which is made if there is none.
    fn enrol(context: &Arc<Context>, backing: Backing) -> Arc<Self> {
        let fresh = Arc::new(Self { backing, context: context.clone() });
        let mut memories = locked(&context.memories);
        let record = memories.entry(fresh.native().1.addr()).or_default();
        let known = record.upgrade();
        if known.is_none() {
            *record = Arc::downgrade(&fresh);
        }
        // Dropping `fresh` takes the lock.
        drop(memories);
        known.unwrap_or(fresh)
    }

    pub(super) fn handle(self: &Arc<Self>) -> NonNull<c_void> {
        // SAFETY: an `Arc` does not point to null.
        unsafe { NonNull::new_unchecked(Arc::as_ptr(self).cast_mut().cast()) }
    }

    /// # Safety
    /// `handle` came from [`handle`](Self::handle), and its memory lives for `'a`.
    pub(super) unsafe fn behind<'a>(handle: *mut c_void) -> &'a Self {
        // SAFETY: `handle()` gave the address of a `Memory` in an `Arc`, which lives for `'a`.
        unsafe { &*handle.cast() }
    }

    pub(super) fn native(&self) -> (MemoryKind, *mut c_void) {
        match &self.backing {
            Backing::Buffer(buffer) => (MemoryKind::Device, buffer.raw()),
            Backing::Pointer(Sharing::Svm, start) => (MemoryKind::Svm, start.handle),
            Backing::Pointer(Sharing::Usm(_), start) => (MemoryKind::Usm, start.handle),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (mut memories, key) = (locked(&self.context.memories), self.native().1.addr());
        if memories.get(&key).map(Weak::strong_count) == Some(0) {
            memories.remove(&key);
        }
    }
}

fn buffer(context: &Context, flags: u64, bytes: usize) -> Result<Owned> {
    // SAFETY: the context is live, and the flags ask for no host pointer.
    unsafe {
        let raw = cl::clCreateBuffer(context.raw(), flags, bytes, null_mut())?;
        Ok(Owned::new(raw, cl::clReleaseMemObject))
    }
}

/// # Safety
/// `buffer` is a live `cl_mem`.
unsafe fn property(buffer: Handle, name: u32) -> Result<usize> {
    // SAFETY: `buffer` is live, and `scalar` tells the driver the size of the local that it fills.
    unsafe { query!(scalar, clGetMemObjectInfo(buffer, name)) }
}

/// # Safety
/// `raw` is a live `cl_mem`.
unsafe fn retain_buffer(context: &Context, raw: Handle, end: usize) -> Result<Owned> {
    // SAFETY: `raw` is a live `cl_mem`, which may be queried whichever context it is of.
    let (owner, size) =
        unsafe { (property(raw, cl::CL_MEM_CONTEXT)?, property(raw, cl::CL_MEM_SIZE)?) };
    let own = context.raw();
    ensure!(owner == own.addr(), VALUE, "expected a buffer of the context {own:?}, got {owner:#x}");
    ensure!(end <= size, VALUE, "expected a buffer of at least {end} bytes, got {size}");
    // SAFETY: `raw` is live, and `Owned` takes over the reference that the retain adds.
    unsafe { cl::clRetainMemObject(raw).map(|()| Owned::new(raw, cl::clReleaseMemObject)) }
}

/// A sub-buffer, since a kernel argument has no offset.
///
/// # Safety
/// `buffer` is a live `cl_mem`.
pub(super) unsafe fn part(buffer: Handle, offset: usize, bytes: usize) -> Result<Owned> {
    // SAFETY: `buffer` stays a live `cl_mem` for the whole call, and `ask` does not outlast it.
    let ask = |name| unsafe { property(buffer, name) };
    // Sub-buffers do not nest.
    let parent = match ask(cl::CL_MEM_ASSOCIATED_MEMOBJECT)? {
        0 => buffer,
        parent => std::ptr::with_exposed_provenance_mut(parent),
    };
    let region = [ask(cl::CL_MEM_OFFSET)? + offset, bytes];
    // SAFETY: the parent is live, and a region is an origin and a size.
    unsafe {
        let form = cl::CL_BUFFER_CREATE_TYPE_REGION;
        let raw = cl::clCreateSubBuffer(parent, 0, form, region.as_ptr().cast())?;
        Ok(Owned::new(raw, cl::clReleaseMemObject))
    }
}

/// A host buffer that stays mapped, which drivers recognise as the end of a direct transfer.
pub(super) struct PinnedBlock {
    buffer: Owned,
    mapping: NonNull<c_void>,
    queue: Arc<CommandQueue>,
}

// SAFETY: the mapping is ordinary memory, which any thread may unmap.
unsafe impl Send for PinnedBlock {}

impl PinnedBlock {
    pub(super) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // No alignment is promised for a mapping.
        let size = bytes + ALLOCATION_ALIGNMENT;
        let buffer = buffer(context, cl::CL_MEM_READ_WRITE | cl::CL_MEM_ALLOC_HOST_PTR, size)?;
        let queue = context.mapping_queue()?;
        let (on, raw, access) =
            (queue.native_handle(), buffer.raw(), cl::CL_MAP_READ | cl::CL_MAP_WRITE);
        // SAFETY: the queue and the buffer are live, and the range is the whole buffer.
        let mapping = unsafe {
            cl::clEnqueueMapBuffer(on, raw, cl::CL_BLOCKING, access, 0, size, 0, null(), null_mut())
        };
        let mapping = NonNull::new(mapping?)
            .ok_or_else(|| error!(OUT_OF_MEMORY, "clEnqueueMapBuffer gave no memory"))?;
        // SAFETY: `size` bytes were just mapped for writing.
        unsafe { mapping.cast::<u8>().write_bytes(0, size) };
        Ok(Self { buffer, mapping, queue })
    }

    pub(super) fn start(&self) -> NonNull<c_void> {
        let padding = self.mapping.addr().get().wrapping_neg() % ALLOCATION_ALIGNMENT;
        // SAFETY: the mapping has that much to spare.
        unsafe { self.mapping.byte_add(padding) }
    }

    pub(super) fn free(self) -> Result<()> {
        let (on, raw) = (self.queue.native_handle(), self.buffer.raw());
        // SAFETY: the mapping is this buffer's.
        unsafe {
            cl::clEnqueueUnmapMemObject(on, raw, self.mapping.as_ptr(), 0, null(), null_mut())
        }?;
        self.queue.synchronize()
    }
}
