//! Tracks how far a stream has got, so that memory is not reused or freed under it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::visitors::Wait;
use super::{DeviceState, EventApi, StreamApi};
use crate::base::{Result, ensure, locked};

/// Counts a stream's operations. Reading it never calls the driver.
#[derive(Default)]
pub(crate) struct Clock {
    enqueued: AtomicU64,
    finished: AtomicU64,
}

/// How many resources may wait for a stream that cannot be asked, before the device is waited for.
const MOST_HELD_UNSEEN: [(usize, Wait); 2] = [(1024, Wait::Needed), (32, Wait::Optional)];
/// How long after its last visit a stream that cannot be asked may still be capturing.
const LONGEST_CAPTURE: Duration = Duration::from_secs(10);

/// Asking the standard library each time costs two locked instructions.
fn this_thread() -> ThreadId {
    thread_local!(static ID: ThreadId = thread::current().id());
    ID.with(|id| *id)
}

#[derive(Default)]
struct Pending {
    /// Events that are being polled, oldest first, and the ticks that they stand for.
    probes: SmallVec<[(u64, Box<dyn EventApi>); 2]>,
    /// What must outlive the operation at each tick.
    held: VecDeque<(u64, Arc<dyn Send + Sync>)>,
}

/// Whose stream it is, which decides what happens when its last holder leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tenure {
    /// It is waited for.
    Own,
    /// The application's. It is waited for.
    Adopted,
    /// The application's, on CUDA or ROCm; see `visitors`. It may belong to one thread.
    Visiting(Option<ThreadId>),
    /// It only ever records a graph, so nothing runs on it.
    Recording,
}

pub(super) struct Queue {
    pending: Mutex<Pending>,
    pub(super) api: Box<dyn StreamApi>,
    pub(super) device_state: &'static DeviceState,
    pub(super) clock: Arc<Clock>,
    pub(super) tenure: Tenure,
    /// The application may enqueue work too, so the stream never counts as idle.
    shared: AtomicBool,
    /// Without any, the stream's handle must be left alone: an event or a fence may outlive it.
    holders: AtomicUsize,
    /// Read while the handle is used without a holder, so that the last one can wait for that.
    handle_in_use: RwLock<()>,
    /// The tick of the last copy that uses host memory.
    host_lent_until: AtomicU64,
    last_visit: Mutex<Option<(ThreadId, Instant)>>,
    /// The driver's last answer.
    was_capturing: AtomicBool,
}

impl Queue {
    /// A queue with one holder.
    pub(super) fn new(
        device_state: &'static DeviceState,
        api: Box<dyn StreamApi>,
        tenure: Tenure,
    ) -> Arc<Self> {
        let queue = Arc::new(Self {
            pending: Mutex::default(),
            api,
            device_state,
            clock: Arc::default(),
            tenure,
            shared: (tenure != Tenure::Own).into(),
            holders: 1.into(),
            handle_in_use: RwLock::default(),
            host_lent_until: 0.into(),
            last_visit: Mutex::default(),
            was_capturing: false.into(),
        });
        if tenure != Tenure::Recording {
            device_state.track(&queue);
        }
        queue
    }

    #[inline]
    pub(super) fn share(&self) {
        self.shared.store(true, Ordering::Relaxed);
    }

    pub(super) fn arrive(&self) {
        self.holders.fetch_add(1, Ordering::AcqRel);
    }

    /// Gives up a hold. After the last, the driver is not called on the stream.
    pub(super) fn leave(&self) -> Result<()> {
        let mut outcome = Ok(());
        match self.tenure {
            Tenure::Own | Tenure::Adopted => {
                self.shared.store(false, Ordering::Relaxed);
                outcome = self.drain();
            }
            Tenure::Visiting(_) => {
                *locked(&self.last_visit) = Some((this_thread(), Instant::now()));
                if !self.has_finished(self.host_lent_until.load(Ordering::Acquire)) {
                    outcome = self.drain();
                } else if self.device_state.visitors.leave_events.load(Ordering::Relaxed) {
                    self.look(true);
                }
            }
            Tenure::Recording => {}
        }
        if self.holders.fetch_sub(1, Ordering::AcqRel) == 1 {
            drop(self.handle_in_use.write());
        }
        outcome
    }

    /// Declares a stream idle for good if it is away and has passed all that it was given.
    pub(super) fn end_if_idle(&self) -> bool {
        let ends = self.holders.load(Ordering::Acquire) == 0
            && self.has_finished(self.clock.enqueued.load(Ordering::Acquire));
        if ends {
            self.clock.finished.store(u64::MAX, Ordering::Release);
        }
        ends
    }

    #[inline]
    pub(super) fn is_another_threads(&self) -> bool {
        matches!(self.tenure, Tenure::Visiting(Some(owner)) if owner != this_thread())
    }

    /// Whether this thread may use the stream's handle.
    pub(super) fn is_within_reach(&self) -> bool {
        self.holders.load(Ordering::Acquire) > 0 && !self.is_another_threads()
    }

    /// Only for a holder, or with the handle marked as in use.
    #[inline]
    pub(super) fn is_capturing(&self) -> bool {
        let Some(driver) = self.device_state.cuda_like else { return false };
        // Nobody can start a capture without the handle, or on the null stream.
        let handle = self.shared.load(Ordering::Relaxed).then(|| self.api.native_handle());
        let Some(handle) = handle.filter(|handle| !handle.is_null()) else { return false };
        // SAFETY: the handle is that of `api`, which is valid while the queue has a holder.
        let is_capturing = unsafe { driver.is_capturing(handle) };
        self.was_capturing.store(is_capturing, Ordering::Relaxed);
        is_capturing
    }

    /// The driver's number for the capture in progress. Only for a holder.
    pub(super) fn capture_id(&self) -> Option<u64> {
        // The runtime's own streams record once.
        let driver = self.device_state.cuda_like.filter(|_| self.tenure != Tenure::Recording)?;
        // SAFETY: the handle is that of `api`, which is valid while the queue has a holder.
        unsafe { driver.capture_id(self.api.native_handle()) }
    }

    /// What stays alive for as long as the graph that is being captured. Only for a holder.
    pub(super) fn watch_graph(&self) -> Result<Weak<()>> {
        let token = Arc::new(());
        let watch = Arc::downgrade(&token);
        match self.device_state.cuda_like.filter(|_| self.tenure != Tenure::Recording) {
            // SAFETY: the handle is that of `api`, which is valid while the queue has a holder.
            Some(driver) => unsafe { driver.tie_to_graph(self.api.native_handle(), token) }?,
            None => _ = self.hold(token),
        }
        Ok(watch)
    }

    /// Whether the stream may have been given work for another stream's capture after `since`.
    pub(super) fn may_have_joined(&self, since: Instant) -> bool {
        let _in_use = self.handle_in_use.read();
        let is_there = match self.is_within_reach() {
            true => self.is_capturing(),
            false => self.holders.load(Ordering::Acquire) > 0,
        };
        is_there || locked(&self.last_visit).is_some_and(|(_, left)| left >= since)
    }

    /// Whether a capture on this stream should keep `wait` from being made for the whole device.
    pub(super) fn may_be_capturing(&self, wait: Wait) -> bool {
        let _in_use = self.handle_in_use.read();
        if self.is_within_reach() {
            return self.is_capturing();
        }
        let is_suspect = |(visitor, left): (ThreadId, Instant)| {
            left.elapsed() < LONGEST_CAPTURE
                && (visitor != this_thread() || self.was_capturing.load(Ordering::Relaxed))
        };
        // Another thread is using its own default stream.
        let is_held = self.holders.load(Ordering::Acquire) > 0;
        wait == Wait::Optional && (is_held || locked(&self.last_visit).is_some_and(is_suspect))
    }

    /// Counts an operation that has been handed to the driver.
    #[inline]
    pub(super) fn tick(&self) {
        self.clock.enqueued.fetch_add(1, Ordering::AcqRel);
    }

    /// A tick that comes after all the work enqueued so far, the application's included.
    pub(super) fn now(&self) -> u64 {
        let unseen = u64::from(self.shared.load(Ordering::Relaxed));
        self.clock.enqueued.fetch_add(unseen, Ordering::AcqRel) + unseen
    }

    fn has_finished(&self, tick: u64) -> bool {
        self.clock.finished.load(Ordering::Acquire) >= tick
    }

    /// Notes that the stream has passed `tick`, and drops what was held for that.
    pub(super) fn reached(&self, tick: u64) {
        // ThreadSanitizer does not see the ordering that `fetch_max` gives.
        let raise = |finished: u64| Some(finished.max(tick));
        let _ = self.clock.finished.fetch_update(Ordering::AcqRel, Ordering::Acquire, raise);
        // Dropped after the lock, as a destructor may come back to this queue.
        let _released: Vec<_> = {
            let mut pending = locked(&self.pending);
            pending.probes.retain(|(tick, _)| !self.has_finished(*tick));
            let due = pending.held.partition_point(|(tick, _)| self.has_finished(*tick));
            pending.held.drain(..due).collect()
        };
    }

    /// Blocks until the stream is idle.
    pub(super) fn drain(&self) -> Result<()> {
        ensure!(
            self.try_to_drain(Wait::Needed)?,
            RUNTIME,
            "a graph is being captured, which a wait would spoil; wait once the capture has ended"
        );
        Ok(())
    }

    /// Likewise, unless a capture is in the way. It says whether it could.
    pub(super) fn try_to_drain(&self, wait: Wait) -> Result<bool> {
        // The host has nothing to wait for, and taking no lock keeps it usable after a fork.
        if self.device_state.device.is_host() {
            return Ok(true);
        }
        let (tick, in_use) = (self.now(), self.handle_in_use.read());
        let outcome = match self.is_within_reach() {
            true if self.is_capturing() => return Ok(false),
            true => Some(self.api.synchronize()),
            false => None,
        };
        drop(in_use);
        match outcome {
            None if !self.has_finished(tick) => return self.device_state.wait_for_all(wait),
            // These drivers also fail a wait that they refuse to make, while the work goes on.
            Some(Err(_)) if self.device_state.cuda_like.is_some() => {}
            _ => self.reached(tick),
        }
        outcome.unwrap_or(Ok(())).map(|()| true)
    }

    /// Learns of progress without blocking.
    pub(super) fn poll(&self) {
        self.look(false);
    }

    /// With `mark_end`, an event follows all the work so far, even while an older one is pending.
    fn look(&self, mark_end: bool) {
        let progress = || -> Result<Option<u64>> {
            let _in_use = self.handle_in_use.read();
            let probes = &mut locked(&self.pending).probes;
            let tick = self.clock.enqueued.load(Ordering::Acquire);
            let is_covered = probes.last().is_some_and(|(last, _)| !mark_end || *last == tick);
            if !is_covered
                && !self.has_finished(tick)
                && self.is_within_reach()
                && !self.is_capturing()
            {
                probes.truncate(1);
                probes.push((tick, self.api.record_untimed()?));
            }
            let mut passed = None;
            for (tick, event) in probes {
                if !event.is_complete()? {
                    break;
                }
                passed = Some(*tick);
            }
            Ok(passed)
        };
        match progress() {
            Ok(Some(tick)) => self.reached(tick),
            outcome => self.device_state.keep_fault(outcome.map(drop), true),
        }
    }

    /// Keeps `resource` until the work enqueued so far has run. It says whether that is still to come.
    pub(super) fn hold(&self, resource: Arc<dyn Send + Sync>) -> bool {
        let mut pending = locked(&self.pending);
        let tick = self.now();
        let is_busy = !self.has_finished(tick);
        if is_busy {
            pending.held.push_back((tick, resource));
        }
        is_busy
    }

    /// Like `hold`, for host memory, which its owner expects back once the stream is dropped.
    pub(super) fn hold_host(&self, resource: Arc<dyn Send + Sync>) {
        if self.hold(resource) && !self.is_capturing() {
            let tick = self.clock.enqueued.load(Ordering::Acquire);
            self.host_lent_until.fetch_max(tick, Ordering::AcqRel);
            self.poll();
        }
    }

    /// The wait for the whole device that is due, if too much is held for a stream that is away.
    pub(super) fn hoarding(&self) -> Option<Wait> {
        let held = (!self.is_within_reach()).then(|| locked(&self.pending).held.len())?;
        MOST_HELD_UNSEEN.into_iter().find(|(most, _)| held > *most).map(|(_, wait)| wait)
    }

    /// What the queue holds, whether or not the stream has passed it.
    pub(super) fn take_held(&self) -> Vec<Arc<dyn Send + Sync>> {
        locked(&self.pending).held.drain(..).map(|(_, resource)| resource).collect()
    }
}

/// The points that a device's streams must pass before a block is idle.
#[derive(Default)]
pub(super) struct Fence(SmallVec<[(Arc<Clock>, u64); 1]>);

impl Fence {
    pub(super) fn after(queues: &[Arc<Queue>]) -> Self {
        let ticks = queues.iter().map(|queue| (queue, queue.now()));
        let busy = ticks.filter(|(queue, tick)| !queue.has_finished(*tick));
        Self(busy.map(|(queue, tick)| (queue.clock.clone(), tick)).collect())
    }

    /// Whether the block is idle as seen by later work on the stream `viewer`, or else by anyone.
    #[inline]
    pub(super) fn has_passed(&self, viewer: Option<&Arc<Clock>>) -> bool {
        self.0.iter().all(|(clock, tick)| {
            viewer.is_some_and(|viewer| Arc::ptr_eq(viewer, clock))
                || clock.finished.load(Ordering::Acquire) >= *tick
        })
    }

    pub(super) fn waits_for(&self, queue: &Queue) -> bool {
        self.0
            .iter()
            .any(|(clock, tick)| Arc::ptr_eq(clock, &queue.clock) && !queue.has_finished(*tick))
    }
}
