//! What CUDA and HIP have in common.
//!
//! Memory, streams, events, modules and the run-time compiler take the same arguments in both
//! interfaces, so one table serves them. Whatever differs is behind [`Vendor`].

mod compiler;
mod device;
mod error;
mod library;
mod program;
mod stream;
pub(super) mod sys;

use std::ffi::{c_int, c_void};

pub(super) use compiler::{Compilation, options_for};
pub(super) use device::{Attributes, Gpu, identify};
pub(super) use error::{Failure, named_by, text_in};
#[cfg(feature = "cuda")]
pub(super) use error::{log_failed_release, text_at};
pub(super) use library::{Interface, Library, functions};
pub(super) use program::{Handle, with_addresses};

use crate::base::{Result, error};
use crate::device::{DeviceInfo, Launch, Program, cuda_like};

/// The calls about stream capture, which older drivers lack.
pub(super) struct Captures {
    status: Option<sys::Capture>,
    info: Option<sys::CaptureInfo>,
    user_objects: Option<sys::UserObjects>,
}

impl Captures {
    /// `keeps_objects`: whether a user object lasts while a graph's clones and executables need it.
    pub(super) fn bind(library: &'static Library, keeps_objects: bool) -> Self {
        Self {
            status: sys::Capture::bind(library).ok(),
            info: sys::CaptureInfo::bind(library).ok(),
            user_objects: sys::UserObjects::bind(library).ok().filter(|_| keeps_objects),
        }
    }
}

/// One device, and the calls that only its vendor's driver has.
///
/// Apart from `enter` and `compile`, methods that call the driver need the device to be entered.
pub(super) trait Vendor: Send + Sync + Sized + 'static {
    /// What is remembered about a kernel between its launches.
    type KernelState: Default + Send + Sync;

    /// Program formats that go to the run-time compiler.
    const SOURCE_FORMATS: &[&str];
    /// Program formats that go straight to the driver.
    const BINARY_FORMATS: &[&str];

    fn calls(&self) -> &sys::Driver;

    fn captures(&self) -> &Captures;

    fn info(&self) -> &DeviceInfo;

    /// Makes the device current on this thread. `None` means that there is nothing to undo.
    fn enter(&self) -> Result<Option<c_int>>;

    fn leave(&self, previous: c_int) -> Result<()>;

    /// Makes the device current, with no way back.
    fn select(&self) -> Result<()>;

    /// Compiles source to an image that the driver loads.
    fn compile(&self, program: &Program) -> Result<Vec<u8>>;

    /// # Safety
    /// `image` is trusted, aligned and followed by a NUL, and it outlives the module.
    unsafe fn load_module(&self, image: *const c_void) -> Result<Handle>;

    /// # Safety
    /// `function` and `stream` are this device's, and the launch suits the function.
    unsafe fn launch(
        &self,
        function: Handle,
        state: &Self::KernelState,
        launch: &Launch<'_>,
        stream: Handle,
    ) -> Result<()>;

    /// # Safety
    /// `from` is `peer`'s memory, `to` and `stream` are this device's, and both ranges are valid.
    unsafe fn copy_from_peer(
        &self,
        peer: &Self,
        from: *const c_void,
        to: *mut c_void,
        bytes: usize,
        stream: Handle,
    ) -> Result<()>;

    /// Runs `body` with the device current. The application's own choice is restored afterwards.
    fn with<T, E: Into<crate::Error>>(
        &self,
        body: impl FnOnce(&sys::Driver) -> Result<T, E>,
    ) -> Result<T> {
        let previous = self.enter()?;
        let outcome = body(self.calls()).map_err(Into::into);
        let restored = previous.map_or(Ok(()), |previous| self.leave(previous));
        outcome.and_then(|value| restored.map(|()| value))
    }

    /// Like `with`, but it asks the driver nothing if host code has just selected the device.
    #[inline(always)]
    fn launching(&self, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let previous = match cuda_like::is_known_current(std::ptr::from_ref(self).cast()) {
            true => None,
            false => self.enter()?,
        };
        let outcome = launch();
        match previous {
            Some(previous) => outcome.and(self.leave(previous)),
            None => outcome,
        }
    }

    /// Like `with`, for calls that the driver forbids by default while any stream is being captured.
    /// They are safe, since they concern only memory and streams that are not part of the graph.
    fn beside_captures<T, E: Into<crate::Error>>(
        &self,
        body: impl FnOnce(&sys::Driver) -> Result<T, E>,
    ) -> Result<T> {
        let (mut mode, calls) = (sys::CAPTURE_RELAXED, self.captures().status.as_ref());
        // SAFETY: the driver swaps the thread's mode with a local that holds a valid one.
        let mut exchange = || calls.map(|calls| unsafe { calls.exchange_mode(&mut mode) });
        self.with(|calls| -> Result<T> {
            exchange().transpose()?;
            let outcome = body(calls).map_err(Into::into);
            let restored = exchange().transpose();
            outcome.and_then(|value| Ok(restored.map(|_| value)?))
        })
    }
}

/// A size in the width that the drivers take it in.
#[inline]
pub(super) fn narrow<T: TryFrom<usize>>(size: usize) -> Result<T> {
    T::try_from(size).map_err(|_| error!(VALUE, "expected a size that fits 32 bits, got {size}"))
}

#[inline]
pub(super) fn extents([x, y, z]: [usize; 3]) -> Result<[u32; 3]> {
    Ok([narrow(x)?, narrow(y)?, narrow(z)?])
}

/// A count that a driver reported. Some are negative or zero where they do not apply.
fn count(value: c_int) -> usize {
    usize::try_from(value).unwrap_or(0)
}
