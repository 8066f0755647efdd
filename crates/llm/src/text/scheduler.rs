//! Callers take turns to run the model for all of them, so it needs no thread of its own.

use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use once_cell::race::OnceBox;
use packrt::{Cancellation, Result, Tensor};

use super::network::Network;
use super::requests::{Batch, Phase, Requests, Usage};
use crate::checks::lock;

/// A step waits up to this share of its own time for callers that are choosing their tokens.
const PATIENCE: f64 = 0.25;
/// How often a waiting caller looks whether it has been cancelled.
const POLL: Duration = Duration::from_millis(20);

pub(super) struct Scheduler {
    pub(super) network: Network,
    shared: Mutex<Shared>,
    changed: Condvar,
    pub(super) process: u32,
    /// The one that a child of `fork` uses, since this one may wait for threads that it lacks.
    forked: OnceBox<Self>,
}

#[derive(Default)]
struct Shared {
    requests: Requests,
    is_running: bool,
    /// How long the others' tokens are worth waiting for.
    due: Option<Instant>,
}

impl Scheduler {
    pub(super) fn new(network: Network) -> Self {
        let (shared, changed, forked) = Default::default();
        Self { network, shared, changed, process: std::process::id(), forked }
    }

    /// The one for this process.
    pub(super) fn here(&self) -> Result<&Self> {
        if self.process == std::process::id() {
            return Ok(self);
        }
        let new = || self.network.with_empty_cache().map(|network| Box::new(Self::new(network)));
        self.forked.get_or_try_init(new)?.here()
    }

    pub(super) fn usage(&self) -> Usage {
        lock(&self.shared).requests.usage(&self.network)
    }

    pub(super) fn start(&self, prompt: Vec<u32>) -> i64 {
        lock(&self.shared).requests.add(prompt)
    }

    /// From now on any caller's step may compute what follows `token`.
    pub(super) fn submit(&self, id: i64, token: u32) {
        let mut shared = lock(&self.shared);
        shared.requests.extend(id, token);
        self.announce(&shared);
    }

    pub(super) fn end(&self, id: i64) {
        let mut shared = lock(&self.shared);
        shared.requests.enter(id, Phase::Ended);
        if !shared.is_running {
            shared.requests.tidy(&self.network);
        }
        self.announce(&shared);
    }

    fn announce(&self, shared: &Shared) {
        if !shared.is_running && !shared.requests.expects_more() {
            self.changed.notify_all();
        }
    }

    /// The logits after a request's last token. If its step fails, the others in it try again.
    pub(super) fn logits(&self, id: i64) -> Result<Tensor> {
        loop {
            // Not under the lock, since it may run the caller's code.
            Cancellation::check()?;
            let mut shared = lock(&self.shared);
            let request = shared.requests.get(id);
            request.is_awaited = matches!(request.phase, Phase::Pending);
            if let Phase::Ready(logits) = &request.phase {
                let logits = logits.clone();
                shared.requests.enter(id, Phase::Choosing);
                return Ok(logits);
            }
            let wait = match shared.due {
                _ if shared.is_running => POLL,
                Some(due) if shared.requests.expects_more() => {
                    due.saturating_duration_since(Instant::now())
                }
                _ => Duration::ZERO,
            };
            if wait.is_zero() {
                self.step(shared, id)?;
            } else {
                drop(self.changed.wait_timeout(shared, wait.min(POLL)));
            }
        }
    }

    fn step(&self, mut shared: MutexGuard<'_, Shared>, leader: i64) -> Result<()> {
        let batch = shared.requests.begin(leader, &self.network)?;
        shared.is_running = true;
        drop(shared);
        let mut step = Running { scheduler: self, batch, logits: None, start: Instant::now() };
        step.logits = Some(self.network.forward(
            &step.batch.tokens,
            &step.batch.lengths,
            step.batch.is_long,
        )?);
        Ok(())
    }
}

/// Closes the step however it ends, so that nobody waits for ever.
struct Running<'a> {
    scheduler: &'a Scheduler,
    batch: Batch,
    logits: Option<Vec<Tensor>>,
    start: Instant,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Scheduler { network, shared, changed, .. } = self.scheduler;
        let mut shared = lock(shared);
        shared.requests.end(&self.batch, self.logits.take(), self.start.elapsed(), network);
        shared.requests.tidy(network);
        shared.is_running = false;
        let patience = self.start.elapsed().mul_f64(PATIENCE).max(Duration::from_millis(1));
        shared.due = Some(Instant::now() + patience);
        changed.notify_all();
    }
}
