//! What CUDA and HIP have beyond the device trait: each thread has a current device, and the
//! application shares that and its streams with us.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::{DeviceState, KernelApi};
use crate::base::{Context, Device, Result};

/// The handle of the stream that differs from thread to thread, in both drivers.
pub(crate) const PER_THREAD_STREAM: usize = 2;
/// Their other name for the null stream.
pub(crate) const LEGACY_STREAM: usize = 1;

pub(crate) trait CudaLike: Send + Sync {
    /// Makes the device current on this thread. `None` means that there is nothing to undo.
    fn enter(&self) -> Result<Option<c_int>>;

    /// Undoes the `enter` that gave `previous`.
    fn leave(&self, previous: c_int) -> Result<()>;

    /// Makes the device current until someone chooses another.
    fn select(&self) -> Result<()>;

    /// Enqueues a kernel that needs nothing but its grid and its block, which are the `sizes`.
    ///
    /// # Safety
    /// The kernel and `stream` are this CUDA device's, and the sizes are within its limits. `arguments`
    /// starts with the address of a value for each parameter, with which the kernel stays in bounds.
    unsafe fn launch(
        &self,
        kernel: &dyn KernelApi,
        sizes: &[u32; 6],
        arguments: &[*const c_void],
        stream: *mut c_void,
    ) -> Result<()>;

    /// Waits for all the device's streams, those that we do not know included.
    fn synchronize(&self) -> Result<()>;

    /// Whether the stream's work is going into a graph instead of running.
    ///
    /// # Safety
    /// `stream` is a live stream of the device.
    unsafe fn is_capturing(&self, stream: *mut c_void) -> bool;

    /// A number that no other capture in the process has, if the driver tells it.
    ///
    /// # Safety
    /// `stream` is a live stream of the device.
    unsafe fn capture_id(&self, stream: *mut c_void) -> Option<u64>;

    /// Drops `token` once the graph that the stream is captured into, its clones and their
    /// executables are all gone. It fails if the driver cannot tell when that is.
    ///
    /// # Safety
    /// `stream` is a live stream of the device.
    unsafe fn tie_to_graph(&self, stream: *mut c_void, token: Arc<()>) -> Result<()>;
}

/// What is known of the thread's device without asking the driver.
#[derive(Clone, Copy)]
enum Knowledge {
    /// The application may change it at any time.
    OutsideCall,
    /// It is put back when the call ends, but the callee may change it until then.
    Nothing,
    /// Generated code has just been entered with it.
    Entered(*const ()),
    /// Generated code has selected it, as it does before its launches.
    Selected(*const ()),
}

thread_local!(static KNOWN: Cell<Knowledge> = const { Cell::new(Knowledge::OutsideCall) });

/// What the back end knows the device by.
#[inline]
fn identity(driver: &dyn CudaLike) -> *const () {
    std::ptr::from_ref(driver).cast()
}

/// Whether a launch can leave out asking the driver for the thread's device.
#[inline]
#[allow(dead_code, reason = "only CUDA and ROCm use it")]
pub(crate) fn is_known_current(device: *const ()) -> bool {
    matches!(KNOWN.get(), Knowledge::Entered(it) | Knowledge::Selected(it) if it == device)
}

#[inline]
pub(crate) fn select(driver: &dyn CudaLike) -> Result<()> {
    let (known, this) = (KNOWN.get(), identity(driver));
    if !matches!(known, Knowledge::Entered(it) if it == this) {
        driver.select()?;
    }
    if !matches!(known, Knowledge::OutsideCall) {
        KNOWN.set(Knowledge::Selected(this));
    }
    Ok(())
}

/// Runs a callee with `device` current, since native code uses the driver without naming a device.
///
/// `is_generated` says that the callee only changes the device through [`select`].
#[inline(never)]
pub(crate) fn with_current<T>(
    device: Device,
    is_generated: bool,
    callee: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // A callee may drive a device that this runtime cannot.
    let Some(state) = DeviceState::known(device) else { return callee() };
    let Some(driver) = state.cuda_like else { return callee() };
    let previous = driver.enter().context(|| format!("making {device} current"))?;
    let known =
        if is_generated { Knowledge::Entered(identity(driver)) } else { Knowledge::Nothing };
    let _restore = Restore { state, driver, previous, known: KNOWN.replace(known) };
    callee()
}

struct Restore {
    state: &'static DeviceState,
    driver: &'static dyn CudaLike,
    previous: Option<c_int>,
    known: Knowledge,
}

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        KNOWN.set(self.known);
        if let Some(previous) = self.previous {
            self.state.keep_fault(self.driver.leave(previous), false);
        }
    }
}
