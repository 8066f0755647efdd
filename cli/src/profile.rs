//! Adds up the runtime's `kernel` spans.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use packrt::{Result, Stream};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::Registry;

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub calls: usize,
    /// Not counting the kernels that it called through the runtime.
    pub time: Duration,
}

#[derive(Default)]
struct Totals {
    kernels: HashMap<String, Kernel>,
    /// The kernels that are running, outermost first, and since when each is counted.
    running: Vec<(Id, String, Instant)>,
}

struct Recorder {
    totals: Arc<Mutex<Totals>>,
    stream: Stream,
}

struct Name(String);

impl Visit for Name {
    fn record_str(&mut self, _: &Field, name: &str) {
        self.0 = name.to_owned();
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

impl Layer<Registry> for Recorder {
    fn on_new_span(&self, span: &Attributes<'_>, id: &Id, _: Context<'_, Registry>) {
        if span.metadata().name() == "kernel" {
            let mut name = Name(String::new());
            span.record(&mut name);
            self.totals.lock().unwrap_or_else(PoisonError::into_inner).running.push((
                id.clone(),
                name.0,
                Instant::now(),
            ));
        }
    }

    fn on_exit(&self, id: &Id, _: Context<'_, Registry>) {
        let mut totals = self.totals.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((_, name, start)) = totals.running.pop_if(|(running, ..)| running == id) else {
            return;
        };
        // On a GPU the call only enqueued the work. A fault shows again in the unprofiled calls.
        let _ = self.stream.synchronize();
        let time = start.elapsed();
        totals.running.iter_mut().for_each(|(_, _, start)| *start += time);
        let kernel = totals
            .kernels
            .entry(name.clone())
            .or_insert_with(|| Kernel { name, ..Kernel::default() });
        (kernel.calls, kernel.time) = (kernel.calls + 1, kernel.time + time);
    }
}

/// The kernels that `work` calls on this thread, slowest first.
pub fn record(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Vec<Kernel>> {
    let totals = Arc::<Mutex<Totals>>::default();
    let recorder = Recorder { totals: totals.clone(), stream: stream.clone() };
    tracing::subscriber::with_default(Registry::default().with(recorder), work)?;
    let mut kernels: Vec<_> = totals
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .kernels
        .drain()
        .map(|(_, kernel)| kernel)
        .collect();
    kernels.sort_by_key(|kernel| Reverse(kernel.time));
    Ok(kernels)
}
