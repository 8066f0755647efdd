//! Command queues and events.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Mutex;
use std::time::Duration;

use super::device::Context;
use super::driver::{self as cl, CL_NON_BLOCKING, Handle, Owned, query};
use super::error::check;
use super::memory::{Place, Sharing};
use super::program::Kernel;
use crate::backend::own;
use crate::base::{Once, Result, ensure, fail, locked};
use crate::device::{Address, EventApi, KernelApi, Launch, StreamApi};

pub(super) struct CommandQueue {
    object: Owned,
    /// Host memory that a copy passes through, and the end of that copy.
    relays: Mutex<Vec<(Vec<u8>, Marker)>>,
    clock: Once<Result<Clock>>,
}

/// A second queue that keeps time. Profiling would slow every command of the first.
struct Clock {
    queue: Owned,
    /// Filling it is what gets timed, since several drivers give a marker no time of its own.
    buffer: Owned,
}

impl Clock {
    const PATTERN: [u8; 4] = [0; 4];

    /// # Safety
    /// The context and its device are live.
    unsafe fn new(context: Handle, device: Handle) -> Result<Self> {
        // SAFETY: both handles are live, and the buffer is a new one.
        unsafe {
            let queue = create(context, device, cl::CL_QUEUE_PROFILING_ENABLE)?;
            let size = Self::PATTERN.len();
            let raw = cl::clCreateBuffer(context, cl::CL_MEM_READ_WRITE, size, null_mut())?;
            Ok(Self { queue, buffer: Owned::new(raw, cl::clReleaseMemObject) })
        }
    }

    fn read_after(&self, marker: &Marker) -> Result<Marker> {
        let (queue, buffer, mut event) = (self.queue.raw(), self.buffer.raw(), null_mut());
        let (pattern, size) = (Self::PATTERN.as_ptr().cast(), Self::PATTERN.len());
        // SAFETY: the handles are live, the buffer is as long as the pattern, and the event is new.
        unsafe {
            let after = &marker.0.raw();
            cl::clEnqueueFillBuffer(queue, buffer, pattern, size, 0, size, 1, after, &mut event)?;
            Marker::flushed(&self.queue, event)
        }
    }
}

/// # Safety
/// The context and its device are live.
unsafe fn create(context: Handle, device: Handle, properties: u64) -> Result<Owned> {
    // SAFETY: both handles are live, and the queue is a new one.
    unsafe {
        let raw = cl::clCreateCommandQueue(context, device, properties)?;
        Ok(Owned::new(raw, cl::clReleaseCommandQueue))
    }
}

impl CommandQueue {
    pub(super) fn new(context: &Context) -> Result<Self> {
        // SAFETY: the context and its device are live.
        let object = unsafe { create(context.raw(), context.device.raw(), 0) }?;
        Ok(Self { object, relays: Mutex::default(), clock: Once::new() })
    }

    /// # Safety
    /// `raw` is null or a live `cl_command_queue`.
    pub(super) unsafe fn adopt(context: &Context, raw: Handle) -> Result<Self> {
        ensure!(!raw.is_null(), VALUE, "expected a cl_command_queue, got null");
        // SAFETY: `raw` is null or a live queue, and null was just refused.
        let ask = |name| unsafe { query!(scalar::<usize>, clGetCommandQueueInfo(raw, name)) };
        let (own, given) = (
            (context.raw().addr(), context.device.raw().addr()),
            (ask(cl::CL_QUEUE_CONTEXT)?, ask(cl::CL_QUEUE_DEVICE)?),
        );
        ensure!(
            given == own,
            VALUE,
            "expected a queue of the context and device {own:x?}, got one of {given:x?}"
        );
        ensure!(
            ask(cl::CL_QUEUE_PROPERTIES)? as u64 & cl::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0,
            VALUE,
            "expected an in-order queue, got an out-of-order one"
        );
        // SAFETY: the queue is live, and the reference that `Owned` releases is the one added here.
        let object = unsafe {
            cl::clRetainCommandQueue(raw)?;
            Owned::new(raw, cl::clReleaseCommandQueue)
        };
        Ok(Self { object, relays: Mutex::default(), clock: Once::new() })
    }

    fn mark(&self) -> Result<Marker> {
        let mut event = null_mut();
        // SAFETY: the queue is live, and the event is a new one.
        unsafe {
            cl::clEnqueueMarkerWithWaitList(self.object.raw(), 0, null(), &mut event)?;
            Marker::flushed(&self.object, event)
        }
    }

    fn clock(&self) -> Result<&Clock> {
        // SAFETY: the queue is live, and keeps its context and its device alive.
        let start = || unsafe {
            let ask =
                |name| query!(scalar::<usize>, clGetCommandQueueInfo(self.object.raw(), name));
            let handle = |name| ask(name).map(std::ptr::with_exposed_provenance_mut);
            Clock::new(handle(cl::CL_QUEUE_CONTEXT)?, handle(cl::CL_QUEUE_DEVICE)?)
        };
        self.clock.get_or_init(start).as_ref().map_err(Clone::clone)
    }

    /// # Safety
    /// Both ranges are valid until the queue has passed the copy, each in the host's memory or in
    /// memory that is shared in this way.
    unsafe fn copy_pointers(
        &self,
        sharing: Sharing,
        from: *const c_void,
        to: *mut c_void,
        bytes: usize,
    ) -> Result<()> {
        let queue = self.object.raw();
        // SAFETY: `self` owns the queue, and both ranges outlast the copy, in memory that the call
        // for `sharing` takes.
        unsafe {
            match sharing {
                Sharing::Svm => cl::clEnqueueSVMMemcpy(
                    queue,
                    CL_NON_BLOCKING,
                    to,
                    from,
                    bytes,
                    0,
                    null(),
                    null_mut(),
                ),
                Sharing::Usm(usm) => usm.copy(queue, to, from, bytes),
            }
        }
    }

    /// Copies through the host, as no one call takes two kinds of memory.
    ///
    /// # Safety
    /// Both ranges are this device's, in bounds, and valid until the queue has passed the copy.
    unsafe fn relay(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        let mut relay = crate::base::zeroed::<u8>(bytes)?;
        let host = relay.as_mut_ptr();
        // SAFETY: `from` and `to` are valid for a copy of `bytes`. `relay` is that long, and is
        // kept until the queue has passed both halves.
        let enqueued = unsafe {
            // A driver may read an upload's source as soon as it is enqueued.
            self.download(from, host, bytes)
                .and_then(|()| self.synchronize())
                .and_then(|()| self.upload(host, to, bytes))
        };
        match enqueued.and_then(|()| self.mark()) {
            Ok(end) => {
                self.drop_finished_relays();
                locked(&self.relays).push((relay, end));
                Ok(())
            }
            Err(error) => self.synchronize().and(Err(error)),
        }
    }

    fn drop_finished_relays(&self) {
        locked(&self.relays).retain(|(_, end)| matches!(end.is_complete(), Ok(false)));
    }
}

impl StreamApi for CommandQueue {
    unsafe fn upload(&self, from: *const u8, to: Address, bytes: usize) -> Result<()> {
        let (queue, from) = (self.object.raw(), from.cast());
        // SAFETY: `to` is a live handle with room for `bytes`, and `from` stays readable until the
        // queue has passed the write, which does not block.
        unsafe {
            match Place::of(to) {
                Place::Buffer(to, at) => cl::clEnqueueWriteBuffer(
                    queue,
                    to,
                    CL_NON_BLOCKING,
                    at,
                    bytes,
                    from,
                    0,
                    null(),
                    null_mut(),
                ),
                Place::Pointer(sharing, to) => self.copy_pointers(sharing, from, to, bytes),
            }
        }
    }

    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        let (queue, to) = (self.object.raw(), to.cast());
        // SAFETY: `from` is a live handle that covers `bytes`, and `to` stays writable until the
        // queue has passed the read.
        unsafe {
            match Place::of(from) {
                Place::Buffer(from, at) => cl::clEnqueueReadBuffer(
                    queue,
                    from,
                    CL_NON_BLOCKING,
                    at,
                    bytes,
                    to,
                    0,
                    null(),
                    null_mut(),
                ),
                Place::Pointer(sharing, from) => self.copy_pointers(sharing, from, to, bytes),
            }
        }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        let queue = self.object.raw();
        // SAFETY: both handles are live, and the ranges are in bounds, apart, and outlast the copy.
        // The guard gives `copy_pointers` only pointers that are shared in one way.
        unsafe {
            match (Place::of(from), Place::of(to)) {
                (Place::Buffer(from, start), Place::Buffer(to, at)) => cl::clEnqueueCopyBuffer(
                    queue,
                    from,
                    to,
                    start,
                    at,
                    bytes,
                    0,
                    null(),
                    null_mut(),
                ),
                (Place::Pointer(a, from), Place::Pointer(b, to))
                    if std::mem::discriminant(&a) == std::mem::discriminant(&b) =>
                {
                    self.copy_pointers(a, from, to, bytes)
                }
                _ => self.relay(from, to, bytes),
            }
        }
    }

    unsafe fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: `to` starts one of this device's allocations, so its handle is live.
        let Place::Buffer(to, at) = (unsafe { Place::of(to) }) else {
            fail!(UNSUPPORTED, "expected a buffer to zero, got a shared pointer");
        };
        // A wide pattern fills faster, and the allocation has room for the rounding.
        let zeros = [0u8; 16];
        let (queue, width) = (self.object.raw(), zeros.len());
        let (pattern, bytes) = (zeros.as_ptr().cast(), bytes.next_multiple_of(width));
        // SAFETY: the buffer's size is a multiple of 128, so the rounded range is within it. The
        // driver copies the `width` bytes of the pattern during the call.
        unsafe {
            cl::clEnqueueFillBuffer(queue, to, pattern, width, at, bytes, 0, null(), null_mut())
        }
    }

    unsafe fn launch(&self, kernel: &dyn KernelApi, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: `self` keeps the queue live, and `launch` requires matching, in-bounds arguments.
        unsafe { own::<Kernel>(kernel)?.enqueue(self.object.raw(), launch) }
    }

    fn record(&self) -> Result<Box<dyn EventApi>> {
        let timed = self.clock()?.read_after(&self.mark()?)?;
        // Later work that started first would make the time late.
        self.wait(&timed).map(|()| Box::new(timed) as _)
    }

    fn record_untimed(&self) -> Result<Box<dyn EventApi>> {
        Ok(Box::new(self.mark()?))
    }

    fn wait(&self, event: &dyn EventApi) -> Result<()> {
        let event = own::<Marker>(event)?.0.raw();
        // SAFETY: the queue and the event are live.
        unsafe { cl::clEnqueueBarrierWithWaitList(self.object.raw(), 1, &event, null_mut()) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the queue is live.
        let outcome = unsafe { cl::clFinish(self.object.raw()) };
        self.drop_finished_relays();
        outcome
    }

    fn native_handle(&self) -> *mut c_void {
        self.object.raw()
    }
}

struct Marker(Owned);

impl Marker {
    /// # Safety
    /// `event` is that of a command that has just been given to `queue`, and nothing else owns it.
    unsafe fn flushed(queue: &Owned, event: Handle) -> Result<Self> {
        // SAFETY: the queue and the event are live.
        unsafe {
            let marker = Self(Owned::new(event, cl::clReleaseEvent));
            // A driver need not start on anything before this.
            cl::clFlush(queue.raw()).map(|()| marker)
        }
    }

    fn status(&self) -> Result<i32> {
        let name = cl::CL_EVENT_COMMAND_EXECUTION_STATUS;
        // SAFETY: `self` holds the event, and releases it only when dropped.
        let status: i32 = unsafe { query!(scalar, clGetEventInfo(self.0.raw(), name)) }?;
        check("an earlier command", status.min(0)).map(|()| status)
    }
    fn nanoseconds(&self) -> Result<u64> {
        // SAFETY: `self` holds the event, and releases it only when dropped.
        unsafe {
            query!(scalar, clGetEventProfilingInfo(self.0.raw(), cl::CL_PROFILING_COMMAND_END))
        }
    }
}

impl EventApi for Marker {
    fn is_complete(&self) -> Result<bool> {
        // Only a wait makes the commands' writes visible; a status does not.
        match self.status()? {
            cl::CL_COMPLETE => self.synchronize().map(|()| true),
            _ => Ok(false),
        }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` holds the event, and releases it only when dropped.
        let outcome = unsafe { cl::clWaitForEvents(1, &self.0.raw()) };
        // The event's own status says more than the wait's.
        outcome.or_else(|error| self.status().and(Err(error)))
    }

    fn elapsed_since(&self, start: &dyn EventApi) -> Result<Duration> {
        let start = own::<Self>(start)?.nanoseconds()?;
        Ok(Duration::from_nanos(self.nanoseconds()?.saturating_sub(start)))
    }
}
