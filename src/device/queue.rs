//! Tracks how far a stream has got, so that memory is not reused or freed under it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use smallvec::SmallVec;

use super::{DeviceState, EventApi, StreamApi};
use crate::base::{Result, locked};

/// Counts a stream's operations. Reading it never calls the driver.
#[derive(Default)]
pub(super) struct Clock {
    enqueued: AtomicU64,
    finished: AtomicU64,
}

#[derive(Default)]
struct Pending {
    /// An event that is being polled, and the tick that it stands for.
    probe: Option<(u64, Box<dyn EventApi>)>,
    /// What must outlive the operation at each tick.
    held: VecDeque<(u64, Arc<dyn Send + Sync>)>,
}

pub(super) struct Queue {
    pending: Mutex<Pending>,
    pub(super) api: Box<dyn StreamApi>,
    pub(super) device_state: &'static DeviceState,
    pub(super) clock: Arc<Clock>,
    /// The application may enqueue work too, so the stream never counts as idle.
    shared: AtomicBool,
    /// An event may outlive its stream, whose adopted handle must then be left alone.
    closed: RwLock<bool>,
}

impl Queue {
    pub(super) fn new(
        device_state: &'static DeviceState,
        api: Box<dyn StreamApi>,
        shared: bool,
    ) -> Arc<Self> {
        let (pending, clock, shared) = (Mutex::default(), Arc::default(), shared.into());
        let queue =
            Arc::new(Self { pending, api, device_state, clock, shared, closed: false.into() });
        device_state.track(&queue);
        queue
    }

    pub(super) fn share(&self) {
        self.shared.store(true, Ordering::Relaxed);
    }

    /// Waits for the stream, and never calls the driver on it again.
    pub(super) fn close(&self) -> Result<()> {
        self.shared.store(false, Ordering::Relaxed);
        let outcome = self.drain();
        *self.closed.write().unwrap_or_else(PoisonError::into_inner) = true;
        outcome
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
            let due = pending.held.partition_point(|(tick, _)| self.has_finished(*tick));
            pending.held.drain(..due).collect()
        };
    }

    /// Blocks until the stream is idle.
    pub(super) fn drain(&self) -> Result<()> {
        // The host has nothing to wait for, and taking no lock keeps it usable after a fork.
        if self.device_state.device.is_host() {
            return Ok(());
        }
        let (tick, closed) =
            (self.now(), self.closed.read().unwrap_or_else(PoisonError::into_inner));
        let outcome = if *closed { Ok(()) } else { self.api.synchronize() };
        drop(closed);
        self.reached(tick);
        outcome
    }

    /// Learns of progress without blocking.
    pub(super) fn poll(&self) {
        let progress = || -> Result<Option<u64>> {
            let closed = self.closed.read().unwrap_or_else(PoisonError::into_inner);
            if *closed {
                return Ok(None);
            }
            let mut pending = locked(&self.pending);
            let tick = self.clock.enqueued.load(Ordering::Acquire);
            if pending.probe.as_ref().is_none_or(|(tick, _)| self.has_finished(*tick)) {
                if self.has_finished(tick) {
                    return Ok(None);
                }
                pending.probe = Some((tick, self.api.record()?));
            }
            match &pending.probe {
                Some((tick, event)) if event.is_complete()? => Ok(Some(*tick)),
                _ => Ok(None),
            }
        };
        match progress() {
            Ok(Some(tick)) => self.reached(tick),
            outcome => self.device_state.keep_fault(outcome.map(drop), true),
        }
    }

    /// Keeps `resource` until the work enqueued so far has run.
    pub(super) fn hold(&self, resource: Arc<dyn Send + Sync>) {
        {
            let mut pending = locked(&self.pending);
            let tick = self.now();
            if self.has_finished(tick) {
                drop(pending);
                return;
            }
            pending.held.push_back((tick, resource));
        }
        self.poll();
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
