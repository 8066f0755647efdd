//! Streams, events, and each thread's current stream.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::Duration;

use super::cuda_like::LEGACY_STREAM;
use super::pool::Arena;
use super::queue::{Clock, Queue, Tenure};
use super::{DeviceState, EventApi, StreamApi};
use crate::base::{Context, Device, Result, ensure};

thread_local! {
    static CURRENT: Current = const { Current(RefCell::new(Vec::new())) };
}

/// A thread's choice of stream for each device.
struct Current(RefCell<Vec<Stream>>);

/// Windows starts no thread while another's destructors run, and a stream may be waiting for one to
/// start. So the wait for our own streams is left to a new thread.
#[cfg(windows)]
impl Drop for Current {
    fn drop(&mut self) {
        let own = self.0.get_mut().extract_if(.., |stream| stream.0.0.tenure == Tenure::Own);
        // No thread starts once the process is ending, and then nothing needs to be waited for.
        let own = std::mem::ManuallyDrop::new(Vec::from_iter(own));
        if !own.is_empty() {
            let _ =
                std::thread::Builder::new().spawn(|| drop(std::mem::ManuallyDrop::into_inner(own)));
        }
    }
}

/// A queue of device work that runs in order. Clones name the same queue.
///
/// Kernels, models and copies use the calling thread's [current](Self::current) stream. Work on
/// the CPU is done before its call returns, so there streams only keep time. Dropping the last
/// clone may block; to know that the work has ended, call [`synchronize`](Self::synchronize).
///
/// ```
/// # use packrt::{Device, Stream};
/// let stream = Stream::new(Device::CPU)?;
/// let previous = stream.make_current()?;
/// assert_eq!(Stream::current(Device::CPU)?, stream);
///
/// // The calls that this thread makes here are queued on `stream`.
/// let done = stream.record()?;
/// stream.synchronize()?;
/// assert!(done.is_complete()?);
/// previous.make_current()?;
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Owner>);

/// One holder of a queue. A queue stays listed for as long as its work may be running.
struct Owner(Arc<Queue>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.device_state.keep_fault(self.0.leave(), true);
    }
}

impl Stream {
    /// Creates a stream.
    ///
    /// # Errors
    /// If the device is absent, or its driver fails.
    pub fn new(device: Device) -> Result<Self> {
        let device_state = DeviceState::of(device)?;
        let api = device_state
            .api
            .create_stream()
            .context(|| format!("creating a stream on {device}"))?;
        Ok(Self::from_api(device_state, api, Tenure::Own))
    }

    /// Uses the application's `CUstream`, `hipStream_t`, `cl_command_queue` or `MTLCommandQueue`.
    ///
    /// A thread holds a clone of its current stream. On CUDA and ROCm a stream is cheap to adopt for
    /// a single call: dropping it only waits for a [copy](Self::copy) that uses host memory. The
    /// per-thread default stream works on the thread that adopted it. On other devices, adopt a
    /// stream once and keep the result, as dropping it blocks.
    ///
    /// # Safety
    /// `native` is an in-order stream of `device`, and stays valid until the last clone is dropped.
    ///
    /// # Errors
    /// If the device is absent, or cannot adopt streams.
    pub unsafe fn from_native(device: Device, native: *mut c_void) -> Result<Self> {
        let device_state = DeviceState::of(device)?;
        let is_visitor = device_state.cuda_like.is_some();
        if is_visitor && native.addr() <= LEGACY_STREAM {
            return device_state.default_stream().inspect(|null| null.queue().share()).cloned();
        }
        // SAFETY: the caller keeps `native`, a stream of this device, valid until the last clone is
        // dropped, which is when the holder leaves the queue.
        let queue = unsafe {
            match is_visitor {
                true => device_state.receive(native),
                false => (device_state.api.adopt_stream(native))
                    .map(|api| Queue::new(device_state, api, Tenure::Adopted)),
            }
        };
        Ok(Self(Arc::new(Owner(queue.context(|| format!("adopting a stream on {device}"))?))))
    }

    pub(crate) fn from_api(
        device_state: &'static DeviceState,
        api: Box<dyn StreamApi>,
        tenure: Tenure,
    ) -> Self {
        Self(Arc::new(Owner(Queue::new(device_state, api, tenure))))
    }

    /// The stream that this thread uses on `device`: at first, one that all threads share.
    ///
    /// # Errors
    /// If the device is absent, or its driver fails.
    pub fn current(device: Device) -> Result<Self> {
        Self::current_on(DeviceState::of(device)?).map(Cow::into_owned)
    }

    /// The shared stream is borrowed, which saves a launch two locked instructions.
    #[inline]
    pub(crate) fn current_on(device_state: &'static DeviceState) -> Result<Cow<'static, Self>> {
        let chosen = CURRENT.try_with(|Current(streams)| {
            streams.borrow().iter().find(|stream| stream.device() == device_state.device).cloned()
        });
        match chosen {
            Ok(Some(stream)) => Ok(Cow::Owned(stream)),
            _ => device_state.default_stream().map(Cow::Borrowed),
        }
    }

    /// Lends the current stream with no locked instruction. `body` must not choose another.
    #[inline(always)]
    pub(crate) fn with_current<T>(
        device_state: &'static DeviceState,
        body: impl Fn(&Self) -> Result<T>,
    ) -> Result<T> {
        let is_ours = |stream: &&Self| std::ptr::eq(stream.queue().device_state, device_state);
        match CURRENT.try_with(|Current(streams)| streams.borrow().iter().find(is_ours).map(&body))
        {
            Ok(Some(outcome)) => outcome,
            _ => body(device_state.default_stream()?),
        }
    }

    /// Makes this the calling thread's stream on its device, and returns the one before.
    ///
    /// # Errors
    /// If the device's shared stream is needed as the result and cannot be created.
    pub fn make_current(&self) -> Result<Self> {
        self.expect_own_thread()?;
        let device_state = self.queue().device_state;
        let previous = Self::current_on(device_state)?;
        self.clone().displace();
        Ok(previous.into_owned())
    }

    /// Makes this the thread's stream, and gives the one that it had chosen before, if any.
    #[inline]
    pub(crate) fn displace(self) -> Option<Self> {
        let device_state = self.queue().device_state;
        Self::replace_current(device_state, Some(self).filter(|it| !device_state.is_default(it)))
    }

    /// Likewise, where `None` is the device's shared stream.
    #[inline]
    pub(crate) fn replace_current(device_state: &DeviceState, new: Option<Self>) -> Option<Self> {
        // A thread that is exiting keeps the shared stream.
        let exchange = |Current(streams): &Current| {
            let mut streams = streams.borrow_mut();
            let place = streams.iter().position(|stream| stream.device() == device_state.device);
            let previous = place.map(|place| streams.swap_remove(place));
            streams.extend(new);
            previous
        };
        CURRENT.try_with(exchange).ok().flatten()
    }

    /// The stream's device.
    pub fn device(&self) -> Device {
        self.queue().device_state.device
    }

    /// The driver's handle, valid while this stream lives. It is null on the CPU and on Vulkan.
    ///
    /// Work that the application enqueues on it is then waited for like the runtime's own.
    pub fn native_handle(&self) -> *mut c_void {
        self.queue().share();
        self.queue().api.native_handle()
    }

    /// Whether the application is capturing this CUDA or ROCm stream into a graph.
    ///
    /// Its work then does not run, so it can neither be waited for nor wait for other streams.
    pub fn is_capturing(&self) -> bool {
        self.queue().is_within_reach() && self.queue().is_capturing()
    }

    /// Marks the end of the work enqueued so far.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn record(&self) -> Result<Event> {
        self.expect_own_thread()?;
        let (queue, tick) = (self.0.0.clone(), self.queue().now());
        let api =
            queue.api.record().context(|| format!("recording an event on {}", self.device()))?;
        Ok(Event { api, queue, tick })
    }

    /// Makes later work on this stream wait for `event`.
    ///
    /// The host only blocks if the event belongs to another device.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn wait(&self, event: &Event) -> Result<()> {
        if event.device() == self.device() {
            self.enqueue("waiting for an event", |api| api.wait(&*event.api))
        } else {
            event.synchronize()
        }
    }

    /// Blocks until the work enqueued so far has run.
    ///
    /// # Errors
    /// If that work failed, or something on the device could not be released since the last wait.
    pub fn synchronize(&self) -> Result<()> {
        self.queue().device_state.report(self.queue().drain())
    }

    #[inline]
    fn expect_own_thread(&self) -> Result<()> {
        ensure!(
            !self.queue().is_another_threads(),
            VALUE,
            "expected a stream that this thread may use, got another thread's default stream"
        );
        Ok(())
    }

    #[inline]
    pub(super) fn queue(&self) -> &Queue {
        &self.0.0
    }

    pub(crate) fn clock(&self) -> &Arc<Clock> {
        &self.queue().clock
    }

    /// Identifies the stream, for as long as it lives.
    pub(crate) fn id(&self) -> *mut c_void {
        Arc::as_ptr(&self.0.0).cast_mut().cast()
    }

    /// Hands an operation to the driver. Part of it may be enqueued even if it fails.
    #[inline(always)]
    pub(crate) fn enqueue<T>(
        &self,
        what: impl fmt::Display,
        operation: impl FnOnce(&dyn StreamApi) -> Result<T>,
    ) -> Result<T> {
        self.expect_own_thread()?;
        let outcome = operation(&*self.queue().api);
        self.queue().tick();
        outcome.context(|| format!("{what} on {}", self.device()))
    }

    /// Keeps host memory until the work enqueued so far has run.
    pub(crate) fn hold(&self, resource: impl Send + Sync + 'static) {
        self.queue().hold_host(Arc::new(resource));
    }

    /// What the driver knows the stream by, which lasts when an application's stream comes and goes.
    #[allow(dead_code, reason = "only CUDA uses it")]
    pub(crate) fn native_identity(&self) -> (usize, Option<ThreadId>) {
        let thread = if let Tenure::Visiting(thread) = self.queue().tenure { thread } else { None };
        (self.queue().api.native_handle().addr(), thread)
    }

    /// Runs `body` with a stream that only records as the current one.
    #[allow(dead_code, reason = "only CUDA uses it")]
    pub(crate) fn recording<T>(
        device_state: &'static DeviceState,
        body: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<(T, RecordedMemory)> {
        let api = device_state.api.create_stream()?;
        let recorder = Self::from_api(device_state, api, Tenure::Recording);
        let displaced = recorder.make_current()?;
        let outcome = device_state.while_recording(|| body(&recorder));
        displaced.make_current()?;
        let bytes = Arena::of(device_state).bytes_in_graph(&recorder);
        Ok((outcome?, RecordedMemory { bytes, _held: recorder.queue().take_held() }))
    }
}

/// The memory that recorded work uses, which must outlive every replay.
#[allow(dead_code, reason = "only CUDA uses it")]
pub(crate) struct RecordedMemory {
    pub(crate) bytes: usize,
    _held: Vec<Arc<dyn Send + Sync>>,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({}, {:?})", self.device(), self.id())
    }
}

/// A point in a [`Stream`], which fires when the work before it has run.
pub struct Event {
    api: Box<dyn EventApi>,
    queue: Arc<Queue>,
    tick: u64,
}

impl Event {
    /// The event's device.
    pub fn device(&self) -> Device {
        self.queue.device_state.device
    }

    /// Whether the event has fired.
    ///
    /// # Errors
    /// If the work before it failed.
    pub fn is_complete(&self) -> Result<bool> {
        let complete = self.api.is_complete().context(|| format!("polling {}", self.device()))?;
        if complete {
            self.queue.reached(self.tick);
        }
        Ok(complete)
    }

    /// Blocks until the event has fired.
    ///
    /// # Errors
    /// As for [`Stream::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        let outcome = self.api.synchronize().inspect(|()| self.queue.reached(self.tick));
        self.queue.device_state.report(outcome)
    }

    /// Waits for both events, and gives the device time from `start` to this one.
    ///
    /// # Errors
    /// If the events belong to different devices, or a wait fails.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let (from, to) = (start.device(), self.device());
        ensure!(
            from == to,
            VALUE,
            "elapsed_since: expected events of one device, got {from} and {to}"
        );
        start.synchronize()?;
        self.synchronize()?;
        self.api.elapsed_since(&*start.api).context(|| format!("timing events on {to}"))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({})", self.device())
    }
}
