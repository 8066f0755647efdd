use std::any::Any;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use super::error::log_failed_release;
use super::program::Kernel;
use super::{Gpu, Handle, Vendor, sys};
use crate::backend::own;
use crate::base::Result;
use crate::device::{Address, DeviceApi, EventApi, KernelApi, Launch, StreamApi};

pub(super) struct Stream<V: Vendor> {
    device: &'static V,
    handle: Handle,
    owned: bool,
}

impl<V: Vendor> Stream<V> {
    pub(super) fn create(device: &'static V) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), sys::STREAM_NON_BLOCKING);
        // SAFETY: the handle is written to a local.
        device.with(|calls| unsafe { calls.create_stream(&mut handle, flags) })?;
        Ok(Self { device, handle: Handle(handle), owned: true })
    }

    /// # Safety
    /// `handle` is a stream of `device` that outlives the result.
    pub(super) unsafe fn adopt(device: &'static V, handle: Handle) -> Self {
        Self { device, handle, owned: false }
    }

    fn mark(&self, flags: c_uint) -> Result<Box<dyn EventApi>> {
        self.device.with(|calls| -> Result<Box<dyn EventApi>> {
            let mut handle = null_mut();
            // SAFETY: the handle is written to a local.
            unsafe { calls.create_event(&mut handle, flags) }?;
            let event = Event { device: self.device, handle: Handle(handle) };
            // SAFETY: both handles are live, and of the current device.
            unsafe { calls.record_event(handle, self.handle.0) }?;
            Ok(Box::new(event))
        })
    }
}

impl<V: Vendor> Drop for Stream<V> {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours, and this is its last use.
            log_failed_release(
                self.device.with(|calls| unsafe { calls.destroy_stream(self.handle.0) }),
            );
        }
    }
}

fn pointer(address: Address) -> *mut c_void {
    address.pointer().cast()
}

impl<V: Vendor> StreamApi for Stream<V> {
    unsafe fn upload(&self, from: *const u8, to: Address, bytes: usize) -> Result<()> {
        let (from, to) = (from.cast(), pointer(to));
        // SAFETY: `bytes` at the host's `from` and the device's `to` last until the stream passes.
        self.device.with(|calls| unsafe { calls.upload(to, from, bytes, self.handle.0) })
    }

    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        let (from, to) = (pointer(from), to.cast());
        // SAFETY: `from` is in bounds on the device, and `to` is writable until the copy has run.
        self.device.with(|calls| unsafe { calls.download(to, from, bytes, self.handle.0) })
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        let (from, to) = (pointer(from), pointer(to));
        // SAFETY: both ranges are on this device, do not overlap, and outlive the queued copy.
        self.device.with(|calls| unsafe { calls.copy(to, from, bytes, self.handle.0) })
    }

    unsafe fn copy_from_peer(
        &self,
        peer: &dyn DeviceApi,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<bool> {
        let Some(Gpu(peer)) = (peer as &dyn Any).downcast_ref::<Gpu<V>>() else { return Ok(false) };
        let (device, from, to) = (self.device, pointer(from), pointer(to));
        // SAFETY: `from` is `peer`'s and `to` is `device`'s, both valid until the copy has run.
        // `with` enters the device that this stream belongs to.
        device.with(|_| unsafe { device.copy_from_peer(peer, from, to, bytes, self.handle) })?;
        Ok(true)
    }

    unsafe fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the fill covers exactly the `bytes` at `to`, which stay valid until it has run.
        self.device.with(|calls| unsafe { calls.fill(pointer(to), 0, bytes, self.handle.0) })
    }

    unsafe fn launch(&self, kernel: &dyn KernelApi, launch: &Launch<'_>) -> Result<()> {
        let Kernel::<V> { function, state, .. } = own(kernel)?;
        // SAFETY: the kernel is this device's and the arguments match its signature, so the launch
        // suits `function`. It only runs with the device current.
        self.device
            .launching(|| unsafe { self.device.launch(*function, state, launch, self.handle) })
    }

    fn record(&self) -> Result<Box<dyn EventApi>> {
        self.mark(sys::EVENT_DEFAULT)
    }

    fn record_untimed(&self) -> Result<Box<dyn EventApi>> {
        self.mark(sys::EVENT_UNTIMED)
    }

    fn wait(&self, event: &dyn EventApi) -> Result<()> {
        let event = own::<Event<V>>(event)?.handle.0;
        // SAFETY: both handles are live. The driver allows the event to be destroyed at any time.
        self.device.with(|calls| unsafe { calls.wait_for_event(self.handle.0, event, 0) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.device.beside_captures(|calls| unsafe { calls.synchronize_stream(self.handle.0) })
    }

    fn native_handle(&self) -> *mut c_void {
        self.handle.0
    }
}

struct Event<V: Vendor> {
    device: &'static V,
    handle: Handle,
}

impl<V: Vendor> Drop for Event<V> {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and this is its last use.
        log_failed_release(self.device.with(|calls| unsafe { calls.destroy_event(self.handle.0) }));
    }
}

impl<V: Vendor> EventApi for Event<V> {
    fn is_complete(&self) -> Result<bool> {
        // SAFETY: `self` holds the event, and releases it only when dropped.
        self.device.beside_captures(|calls| match unsafe { calls.query_event(self.handle.0) } {
            Err(failure) if failure.status == sys::NOT_READY => Ok(false),
            outcome => outcome.map(|()| true),
        })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` holds the event, and releases it only when dropped.
        self.device.beside_captures(|calls| unsafe { calls.synchronize_event(self.handle.0) })
    }

    fn elapsed_since(&self, start: &dyn EventApi) -> Result<Duration> {
        let (start, end, mut milliseconds) = (own::<Self>(start)?.handle.0, self.handle.0, 0.0);
        // SAFETY: both events are live, and the result is written to a local.
        self.device.with(|calls| unsafe { calls.elapsed_time(&mut milliseconds, start, end) })?;
        // The time is negative if `start` fired last.
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}
