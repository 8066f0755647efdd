//! The application's CUDA and HIP streams, which are made current for a call and then taken away.
//!
//! Neither step may wait or call the driver, and afterwards the stream may be destroyed at any time.
//! So its queue stays listed as *away*: memory that it may still be using goes only to work on the
//! same stream, until an event or a wait for the whole device shows that the stream has passed it.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use super::DeviceState;
use super::cuda_like::PER_THREAD_STREAM;
use super::queue::{Queue, Tenure};
use crate::base::{Result, locked};

/// Above the size of PyTorch's pools of streams.
const MOST_LISTED: usize = 256;

/// A stream's handle, and its thread if it has one.
type Key = (usize, Option<ThreadId>);

#[derive(Default)]
pub(super) struct Visitors {
    listed: Mutex<Vec<(Key, Arc<Queue>)>>,
    /// Set once an absent stream has made us wait. From then on each leaves an event behind.
    pub(super) leave_events: AtomicBool,
}

impl DeviceState {
    /// The queue of the stream `native`, with one more holder.
    ///
    /// # Safety
    /// `native` is a stream of this device, and stays valid until that holder has left.
    pub(super) unsafe fn receive(&'static self, native: *mut c_void) -> Result<Arc<Queue>> {
        let thread = (native.addr() == PER_THREAD_STREAM).then(|| thread::current().id());
        let (key, mut listed) = ((native.addr(), thread), locked(&self.visitors.listed));
        if let Some((_, queue)) = listed.iter().find(|(other, _)| *other == key) {
            queue.arrive();
            return Ok(queue.clone());
        }
        // SAFETY: the queue only uses the stream while it has a holder, each of which vouches for it.
        let api = unsafe { self.api.adopt_stream(native) }?;
        let queue = Queue::new(self, api, Tenure::Visiting(thread));
        listed.push((key, queue.clone()));
        let is_crowded = listed.len().is_multiple_of(MOST_LISTED);
        drop(listed);
        if is_crowded && !queue.is_capturing() {
            self.keep_fault(self.wait_for_all(), true);
        }
        Ok(queue)
    }

    /// Waits for the whole device, and forgets the streams that are away.
    pub(super) fn wait_for_all(&self) -> Result<()> {
        let Some(driver) = self.cuda_like else { return Ok(()) };
        let queues = self.queues();
        let ticks: Vec<_> = queues.iter().map(|queue| queue.now()).collect();
        let outcome = driver.synchronize();
        queues.iter().zip(ticks).for_each(|(queue, tick)| queue.reached(tick));
        locked(&self.visitors.listed).retain(|(_, queue)| !queue.end_if_idle());
        outcome
    }

    /// The last resort when memory is piling up behind a stream that cannot be asked.
    pub(super) fn catch_up(&'static self) {
        if !self.is_capturing() {
            self.visitors.leave_events.store(true, Relaxed);
            self.keep_fault(self.wait_for_all(), true);
        }
    }
}
