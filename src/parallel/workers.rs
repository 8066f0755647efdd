//! A rayon pool whose threads start when they are first needed.
//!
//! So a thread that the system refuses costs only that thread, and only until it relents.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

use crate::base::{locked, warn_user};

const STACK_BYTES: usize = 8 << 20;
/// How long launches do without a thread that could not be started, before they ask again.
const PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Workers {
    pool: ThreadPool,
    running: AtomicUsize,
    unstarted: Mutex<Unstarted>,
}

#[derive(Default)]
struct Unstarted {
    /// Shared with the new thread, because a failed start drops what it was given.
    threads: Vec<Arc<Mutex<Option<ThreadBuilder>>>>,
    refused_at: Option<Instant>,
}

impl Workers {
    /// The caller holds a `Lock`, so no `fork` comes between.
    pub(super) fn new(count: usize) -> Option<Self> {
        // rayon's queues set this up at their first use, in a cell that a child could inherit half-set.
        crossbeam_epoch::default_collector();
        let mut unstarted = Unstarted::default();
        let builder = ThreadPoolBuilder::new().num_threads(count).spawn_handler(|thread| {
            unstarted.threads.push(Arc::new(Some(thread).into()));
            Ok(())
        });
        let pool = (count > 0).then(|| builder.build().ok())??;
        Some(Self { pool, running: 0.into(), unstarted: unstarted.into() })
    }

    pub(super) fn count(&self) -> usize {
        self.pool.current_num_threads()
    }

    /// Hands `job` to the pool, if that has or can get `needed` threads.
    pub(super) fn spawn(&self, needed: usize, job: impl FnOnce() + Send + 'static) -> bool {
        let is_staffed = self.running.load(Ordering::Acquire) >= needed || self.start(needed);
        if is_staffed {
            self.pool.spawn(job);
        }
        is_staffed
    }

    #[cold]
    fn start(&self, needed: usize) -> bool {
        let mut unstarted = locked(&self.unstarted);
        while let index = self.running.load(Ordering::Acquire)
            && index < needed
        {
            if unstarted.refused_at.is_some_and(|refusal| refusal.elapsed() < PAUSE) {
                return false;
            }
            let thread = unstarted.threads[index].clone();
            let builder =
                std::thread::Builder::new().name(format!("packrt-{index}")).stack_size(STACK_BYTES);
            if let Err(cause) =
                builder.spawn(move || { locked(&thread).take() }.map(ThreadBuilder::run))
            {
                let is_first = unstarted.refused_at.replace(Instant::now()).is_none();
                drop(unstarted);
                if is_first {
                    let count = self.count();
                    warn_user(format_args!(
                        "only {index} of {count} worker threads started ({cause}); launches keep trying"
                    ));
                }
                return false;
            }
            self.running.store(index + 1, Ordering::Release);
        }
        true
    }
}
