//! Launches that are recorded once, and replayed with one call.

use std::ptr::null_mut;
use std::sync::Arc;

use super::device::Cuda;
use super::sys;
use crate::backend::cuda_family::{Handle, Vendor, log_failed_release};
use crate::base::{Context, Device, Result, catch_panic};
use crate::device::DeviceState;
use crate::device::stream::{RecordedMemory, Stream};

/// Dropping it waits for no replay, but outlasts them all.
pub(crate) struct Graph {
    device_state: &'static DeviceState,
    executable: Arc<Executable>,
}

struct Executable {
    cuda: &'static Cuda,
    calls: &'static sys::Graphs,
    handle: Handle,
    memory: RecordedMemory,
}

impl Graph {
    /// Whether the device's driver has graphs.
    pub(crate) fn is_offered_by(device: Device) -> bool {
        Cuda::of(device).is_ok_and(|cuda| cuda.driver.graphs.is_ok())
    }

    /// Records what `body` enqueues on the device's current stream, none of which runs.
    pub(crate) fn capture<T>(
        device: Device,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let (cuda, device_state) = (Cuda::of(device)?, DeviceState::of(device)?);
        let (calls, mut graph) = (cuda.driver.graphs.as_ref().map_err(Clone::clone)?, null_mut());
        let recorded = Stream::recording(device_state, |stream| {
            // This mode leaves other threads free to allocate and wait.
            let (stream, mode) = (stream.native_handle(), sys::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
            // SAFETY: the stream is new, and nothing else knows it.
            cuda.with(|_| unsafe { calls.begin_capture(stream, mode) })?;
            let outcome = catch_panic(body);
            // SAFETY: this thread began the capture, and the graph is written to a local.
            let ended = cuda.with(|_| unsafe { calls.end_capture(stream, &mut graph) });
            outcome.and_then(|value| ended.map(|()| value))
        });
        let made = recorded.and_then(|(value, memory)| {
            let mut handle = null_mut();
            // SAFETY: the capture succeeded, so `graph` is live. The handle is written to a local.
            cuda.beside_captures(|_| unsafe { calls.instantiate(&mut handle, graph, 0) })?;
            let executable = Arc::new(Executable { cuda, calls, handle: Handle(handle), memory });
            Ok((Self { device_state, executable }, value))
        });
        if !graph.is_null() {
            // SAFETY: an executable does not need the graph that it was made from.
            log_failed_release(cuda.with(|_| unsafe { calls.destroy(graph) }));
        }
        made.context(|| format!("capturing a graph on {device}"))
    }

    /// The memory that was allocated during the capture, which the graph keeps.
    pub(crate) fn bytes(&self) -> usize {
        self.executable.memory.bytes
    }

    /// Enqueues the recorded work on the current stream.
    ///
    /// # Safety
    /// The kernels, and the memory that was allocated before the capture, are all still there.
    pub(crate) unsafe fn replay(&self) -> Result<()> {
        let Executable { cuda, calls, handle, .. } = &*self.executable;
        Stream::current_on(self.device_state)?.enqueue("replaying a graph", |stream| {
            // SAFETY: both handles are this device's, and the caller vouches for what the graph uses.
            cuda.with(|_| unsafe { calls.launch(handle.0, stream.native_handle()) })
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.device_state.retire(self.executable.clone());
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: the executable is ours, and its replays have run.
        let destroy = |_: &_| unsafe { self.calls.destroy_executable(self.handle.0) };
        log_failed_release(self.cuda.beside_captures(destroy));
    }
}
