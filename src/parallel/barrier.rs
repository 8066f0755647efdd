use std::sync::atomic::Ordering::SeqCst;

use super::signal::Signal;
use super::sync::AtomicU64;

const FIELD: u64 = (1 << 21) - 1;
const ARRIVED: u64 = 1;
const LEFT: u64 = 1 << 21;
const PHASE: u64 = 1 << 42;

/// A reusable barrier that tasks leave when they end, so that none waits for a task that is gone.
///
/// One word counts the tasks that have arrived, those that have left, and the phases so far.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Barrier(AtomicU64);

impl Barrier {
    /// Counts an arrival or a departure, and opens the barrier if every task is accounted for.
    fn count(&self, step: u64, tasks: usize, signal: &Signal) -> u64 {
        let state = self.0.fetch_add(step, SeqCst).wrapping_add(step);
        let (arrived, left) = (state & FIELD, (state / LEFT) & FIELD);
        if arrived > 0 && arrived + left == tasks as u64 {
            // Every other task is waiting or gone, so nothing else writes now.
            self.0.store((state - arrived).wrapping_add(PHASE), SeqCst);
            signal.notify();
        }
        state / PHASE
    }

    /// Returns when all of `tasks` have arrived or left, or when `abandoned`.
    pub(super) fn wait(&self, tasks: usize, signal: &Signal, abandoned: impl Fn() -> bool) {
        let phase = self.count(ARRIVED, tasks, signal);
        signal.wait_until(|| self.0.load(SeqCst) / PHASE != phase || abandoned());
    }

    pub(super) fn leave(&self, tasks: usize, signal: &Signal) {
        self.count(LEFT, tasks, signal);
    }
}
