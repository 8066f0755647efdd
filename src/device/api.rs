use std::any::Any;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::time::Duration;

use super::{Address, DeviceInfo, KernelSignature, Launch, MemoryKind, Program};
use crate::base::{Result, fail};

/// One device of a back end: a thin layer over its driver.
///
/// The runtime checks bounds, skips empty operations, enforces the limits in
/// [`info`](Self::info), pools allocations and keeps memory alive while a stream uses it. Methods
/// added later will have defaults.
///
/// # Safety
/// Every method of the device, and of the streams, events and kernels that it hands out, does what
/// its documentation says. In particular, live allocations never overlap.
pub unsafe trait DeviceApi: Any + Send + Sync {
    /// The device's identity and limits.
    fn info(&self) -> &DeviceInfo;

    /// Allocates `bytes`, which is never zero, aligned to 128.
    ///
    /// For [`MemoryKind::Device`] the result is an [`Address`] handle. [`MemoryKind::Pinned`] is
    /// only asked for if `info` lists it, and the result is a host pointer to initialised memory.
    ///
    /// # Errors
    /// [`OUT_OF_MEMORY`](crate::ErrorKind::OUT_OF_MEMORY) makes the runtime empty its pool and retry.
    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<c_void>>;

    /// Frees an allocation.
    ///
    /// # Safety
    /// `handle` came from `allocate` with the same size and kind, and nothing uses it any more.
    unsafe fn free(&self, handle: NonNull<c_void>, bytes: usize, kind: MemoryKind) -> Result<()>;

    /// Creates a stream.
    fn create_stream(&self) -> Result<Box<dyn StreamApi>>;

    /// The stream that threads share until they choose another. It is asked for once.
    fn default_stream(&self) -> Result<Box<dyn StreamApi>> {
        self.create_stream()
    }

    /// Wraps a stream that the application made with the driver.
    ///
    /// # Safety
    /// `native` is a stream of this device, and stays valid while the result lives.
    unsafe fn adopt_stream(&self, native: *mut c_void) -> Result<Box<dyn StreamApi>> {
        fail!(UNSUPPORTED, "{} cannot adopt the stream {native:?}", self.info().name)
    }

    /// Compiles or loads a program, from `binary` if there is one.
    ///
    /// `binary` is what [`ProgramApi::binary`] gave for the same program, device and driver.
    ///
    /// # Safety
    /// The code is trusted: drivers do not defend against malformed programs.
    unsafe fn load_program(
        &self,
        program: &Program,
        binary: Option<&[u8]>,
    ) -> Result<Box<dyn ProgramApi>> {
        let _ = binary;
        fail!(
            UNSUPPORTED,
            "{} cannot run programs in the format `{}`",
            self.info().name,
            program.format
        )
    }

    /// The [`Address`] handle for DLPack's `data` pointer, and whatever must outlive its use.
    ///
    /// # Safety
    /// `data` is this device's memory in DLPack's meaning. The tensor ends `end` bytes after it.
    unsafe fn import_memory(
        &self,
        data: NonNull<c_void>,
        end: usize,
    ) -> Result<(NonNull<c_void>, Box<dyn Send + Sync>)> {
        let _ = end;
        Ok((data, Box::new(())))
    }

    /// DLPack's `data` pointer for an [`Address`] handle.
    ///
    /// # Safety
    /// `handle` is live.
    unsafe fn export_memory(&self, handle: NonNull<c_void>) -> Result<NonNull<c_void>> {
        Ok(handle)
    }

    /// A `data` pointer for just the `bytes` at `start`, and whatever must outlive its use.
    ///
    /// Many consumers ignore DLPack's byte offset. With `None`, they get one all the same.
    ///
    /// # Safety
    /// The handle is live, and covers the range.
    #[allow(clippy::type_complexity, reason = "it is the pair that `import_memory` gives")]
    unsafe fn export_range(
        &self,
        start: Address,
        bytes: usize,
    ) -> Result<Option<(NonNull<c_void>, Box<dyn Send + Sync>)>> {
        let _ = (start, bytes);
        Ok(None)
    }

    /// Bytes that are free now, if the driver tells.
    fn available_memory(&self) -> Option<u64> {
        None
    }
}

/// A queue of work that runs in order, and that several threads may use at once.
///
/// Methods that enqueue may return before the work has run. Sizes are never zero, ranges are in
/// bounds and do not overlap, and memory stays valid until the stream has passed the operation.
pub trait StreamApi: Any + Send + Sync {
    /// Enqueues a copy from the host.
    ///
    /// # Safety
    /// Both ranges meet the conditions above.
    unsafe fn upload(&self, from: *const u8, to: Address, bytes: usize) -> Result<()>;

    /// Enqueues a copy to the host. The bytes are there once a wait for the copy has returned.
    ///
    /// # Safety
    /// Both ranges meet the conditions above.
    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()>;

    /// Enqueues a copy within the device.
    ///
    /// # Safety
    /// Both ranges meet the conditions above.
    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()>;

    /// Enqueues a copy from another device, or returns `false` to have it go through the host.
    ///
    /// # Safety
    /// Both ranges meet the conditions above, and `from` belongs to `peer`.
    unsafe fn copy_from_peer(
        &self,
        peer: &dyn DeviceApi,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<bool> {
        let _ = (peer, from, to, bytes);
        Ok(false)
    }

    /// Enqueues setting a range, which starts at an allocation's start, to zero.
    ///
    /// # Safety
    /// The range meets the conditions above. The allocation's size is a multiple of 128.
    unsafe fn zero(&self, to: Address, bytes: usize) -> Result<()>;

    /// Enqueues a kernel.
    ///
    /// # Safety
    /// The kernel is this device's, the arguments match its signature, and it stays in bounds.
    unsafe fn launch(&self, kernel: &dyn KernelApi, launch: &Launch<'_>) -> Result<()> {
        let _ = (kernel, launch);
        fail!(UNSUPPORTED, "this device cannot launch kernels")
    }

    /// An event that fires when the work enqueued so far has run, with no further call needed.
    fn record(&self) -> Result<Box<dyn EventApi>>;

    /// Like [`record`](Self::record), for an event that is never timed, which may cost less.
    fn record_untimed(&self) -> Result<Box<dyn EventApi>> {
        self.record()
    }

    /// Makes later work wait for an event of the same device, without blocking the host.
    fn wait(&self, event: &dyn EventApi) -> Result<()>;

    /// Blocks until the work enqueued so far has run.
    ///
    /// Even when this fails, that work must not touch host memory afterwards.
    fn synchronize(&self) -> Result<()>;

    /// The driver's own handle, or null.
    fn native_handle(&self) -> *mut c_void {
        std::ptr::null_mut()
    }
}

/// A point in a stream.
pub trait EventApi: Any + Send + Sync {
    /// Whether the event has fired. `true` counts as a wait.
    fn is_complete(&self) -> Result<bool>;

    /// Blocks until the event has fired.
    fn synchronize(&self) -> Result<()>;

    /// Device time from `start`, an event of the same device, to this one. Both have fired.
    fn elapsed_since(&self, start: &dyn EventApi) -> Result<Duration>;
}

/// A program that is ready to run on one device. It outlives its kernels and their launches.
pub trait ProgramApi: Any + Send + Sync {
    /// One of the program's kernels.
    fn kernel(&self, signature: &KernelSignature) -> Result<Box<dyn KernelApi>>;

    /// A form that loads faster than the original, for the program cache.
    fn binary(&self) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

/// A kernel of a loaded program, which several threads may launch at once.
pub trait KernelApi: Any + Send + Sync {
    /// The kernel's own limit on threads in a block, if it is lower than the device's.
    fn max_threads_per_block(&self) -> Option<usize> {
        None
    }
}
