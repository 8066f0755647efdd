//! A stream is a command queue, whose operations are gathered into command buffers.
//!
//! Once the application has the queue, nothing is held back, so it can add its own work at any point.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::device::Shared;
use super::driver::{Command, Driver};
use super::memory::{self, BLIT_ALIGNMENT, Staging};
use super::program::Kernel;
use crate::backend::own;
use crate::base::{Error, Result, locked};
use crate::device::{Address, EventApi, KernelApi, Launch, StreamApi};

/// Enough to spread the cost of a commit, and few enough to start the GPU early.
const BATCH_COMMANDS: usize = 32;

/// A download whose bytes are still in its staging buffer.
struct Readback<D: Driver> {
    staging: Staging<D>,
    to: *mut u8,
    bytes: usize,
}

// SAFETY: the stream's caller lends the host range until a wait, on any thread, has returned.
unsafe impl<D: Driver> Send for Readback<D> {}

struct Batch<D: Driver> {
    submission: Arc<D::Submission>,
    readbacks: Vec<Readback<D>>,
    /// The events that this batch waits for.
    gates: Vec<Arc<D::Event>>,
}

/// A batch that has not been committed.
struct Draft<D: Driver> {
    recording: D::Recording,
    commands: usize,
    readbacks: Vec<Readback<D>>,
    gates: Vec<Arc<D::Event>>,
}

struct Progress<D: Driver> {
    draft: Option<Draft<D>>,
    /// Whether the application has the queue.
    is_shared: bool,
    in_flight: VecDeque<Batch<D>>,
    /// How many batches have left `in_flight`.
    retired: usize,
    /// The first failure that no wait has reported.
    fault: Option<Error>,
}

impl<D: Driver> Progress<D> {
    /// Finishes the first `count` batches ever submitted, and any after them that have ended.
    fn retire(&mut self, count: usize) {
        while self
            .in_flight
            .front()
            .is_some_and(|next| self.retired < count || D::has_ended(&next.submission))
        {
            let Some(batch) = self.in_flight.pop_front() else { break };
            self.retired += 1;
            if let Err(error) = D::wait(&batch.submission) {
                self.fault.get_or_insert(error);
                continue;
            }
            for Readback { staging, to, bytes } in batch.readbacks {
                // SAFETY: the GPU has filled the staging buffer, and the host range is still lent.
                unsafe { staging.contents().copy_to_nonoverlapping(to, bytes) };
            }
        }
    }
}

/// The end of one batch.
struct Mark<D: Driver> {
    progress: Arc<Mutex<Progress<D>>>,
    submission: Arc<D::Submission>,
    /// The batches up to and including this one.
    count: usize,
}

impl<D: Driver> Mark<D> {
    fn wait(&self) -> Result<()> {
        // Outside the lock, so that other threads can go on submitting.
        let outcome = D::wait(&self.submission);
        let mut progress = locked(&self.progress);
        progress.retire(self.count);
        progress.fault.take().map_or(outcome.map(drop), Err)
    }
}

pub(super) struct Stream<D: Driver> {
    device: &'static Shared<D>,
    queue: D::Queue,
    progress: Arc<Mutex<Progress<D>>>,
}

impl<D: Driver> Stream<D> {
    pub(super) fn new(device: &'static Shared<D>, queue: D::Queue, is_shared: bool) -> Self {
        let progress = Progress {
            draft: None,
            is_shared,
            in_flight: VecDeque::new(),
            retired: 0,
            fault: None,
        };
        Self { device, queue, progress: Arc::new(Mutex::new(progress)) }
    }

    /// Takes the open batch, or begins one.
    fn draft(&self, progress: &mut Progress<D>) -> Result<Draft<D>> {
        if let Some(open) = progress.draft.take() {
            return Ok(open);
        }
        progress.retire(0);
        let mut recording = self.device.driver.begin(&self.queue)?;
        // A wait is only promised to hold up its own command buffer, so later ones repeat it.
        for gate in progress.in_flight.iter().flat_map(|batch| &batch.gates) {
            // SAFETY: the command uses no buffer.
            unsafe { D::encode(&mut recording, &Command::Wait(&**gate)) }?;
        }
        Ok(Draft { recording, commands: 0, readbacks: Vec::new(), gates: Vec::new() })
    }

    fn commit(&self, progress: &mut Progress<D>, draft: Draft<D>) -> Mark<D> {
        let Draft { recording, readbacks, gates, .. } = draft;
        let submission = Arc::new(self.device.driver.commit(recording));
        progress.in_flight.push_back(Batch { submission: submission.clone(), readbacks, gates });
        let count = progress.retired + progress.in_flight.len();
        Mark { progress: self.progress.clone(), submission, count }
    }

    /// Adds a command, and lets `note` add what goes with it.
    ///
    /// # Safety
    /// The command's buffers are live, and it stays within them.
    unsafe fn run(&self, command: Command<'_, D>, note: impl FnOnce(&mut Draft<D>)) -> Result<()> {
        let mut progress = locked(&self.progress);
        let mut draft = self.draft(&mut progress)?;
        // SAFETY: the caller vouches for the command's buffers and ranges.
        let outcome =
            unsafe { D::encode(&mut draft.recording, &command) }.map(|()| note(&mut draft));
        draft.commands += 1;
        if progress.is_shared || draft.commands >= BATCH_COMMANDS {
            self.commit(&mut progress, draft);
        } else {
            progress.draft = Some(draft);
        }
        outcome
    }

    /// Commits everything so far. Even an empty command buffer comes after the application's work.
    fn mark(&self, signal: Option<&D::Event>) -> Result<Mark<D>> {
        let mut progress = locked(&self.progress);
        let mut draft = self.draft(&mut progress)?;
        // SAFETY: the command uses no buffer.
        let encode = |event| unsafe { D::encode(&mut draft.recording, &Command::Signal(event)) };
        let outcome = signal.map_or(Ok(()), encode);
        outcome.and(Ok(self.commit(&mut progress, draft)))
    }

    fn commit_draft(&self, progress: &mut Progress<D>) {
        progress.draft.take().map(|draft| self.commit(progress, draft));
    }
}

impl<D: Driver> Drop for Stream<D> {
    fn drop(&mut self) {
        let mut progress = locked(&self.progress);
        self.commit_draft(&mut progress);
        // An event may outlive the stream, and must not write to host memory that has gone since.
        progress.retire(usize::MAX);
    }
}

impl<D: Driver> StreamApi for Stream<D> {
    unsafe fn upload(&self, from: *const u8, to: Address, bytes: usize) -> Result<()> {
        let staging = Staging::new(&self.device.driver, bytes)?;
        // SAFETY: `from` and `to` each hold `bytes`, and so does the new staging buffer, which the
        // command buffer retains after `staging` is dropped.
        unsafe {
            from.copy_to_nonoverlapping(staging.contents(), bytes);
            self.copy(staging.address(), to, bytes)
        }
    }

    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        let readback = Readback { staging: Staging::new(&self.device.driver, bytes)?, to, bytes };
        // SAFETY: `from` and the staging buffer each hold `bytes`. `to` is lent until a wait
        // returns, and the readback is done by then.
        memory::copy(self.device, from, readback.staging.address(), bytes, |command| unsafe {
            self.run(command, |draft| draft.readbacks.push(readback))
        })
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the command touches only the `bytes` at `from` and `to`, both in live buffers.
        memory::copy(self.device, from, to, bytes, |command| unsafe { self.run(command, |_| ()) })
    }

    unsafe fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        let bytes = bytes.next_multiple_of(BLIT_ALIGNMENT);
        // SAFETY: `to` starts a live buffer whose size is a multiple of 128, so the rounding fits.
        unsafe { self.run(Command::Zero { to, bytes }, |_| ()) }
    }

    unsafe fn launch(&self, kernel: &dyn KernelApi, launch: &Launch<'_>) -> Result<()> {
        let kernel: &Kernel<D> = own(kernel)?;
        // SAFETY: the command binds the launch's own buffers, which the kernel stays within.
        kernel.dispatch(launch, |command| unsafe { self.run(command, |_| ()) })
    }

    fn record(&self) -> Result<Box<dyn EventApi>> {
        let signal = Arc::new(self.device.driver.new_event()?);
        Ok(Box::new(Event { mark: self.mark(Some(&signal))?, signal }))
    }

    fn wait(&self, event: &dyn EventApi) -> Result<()> {
        let gate = &own::<Event<D>>(event)?.signal;
        // SAFETY: the command uses no buffer.
        unsafe { self.run(Command::Wait(&**gate), |draft| draft.gates.push(gate.clone())) }
    }

    fn synchronize(&self) -> Result<()> {
        self.mark(None).inspect_err(|_| locked(&self.progress).retire(usize::MAX))?.wait()
    }

    fn native_handle(&self) -> *mut c_void {
        let mut progress = locked(&self.progress);
        progress.is_shared = true;
        self.commit_draft(&mut progress);
        D::queue_handle(&self.queue)
    }
}

struct Event<D: Driver> {
    mark: Mark<D>,
    signal: Arc<D::Event>,
}

impl<D: Driver> EventApi for Event<D> {
    fn is_complete(&self) -> Result<bool> {
        if D::has_ended(&self.mark.submission) {
            self.mark.wait().map(|()| true)
        } else {
            Ok(false)
        }
    }

    fn synchronize(&self) -> Result<()> {
        self.mark.wait()
    }

    fn elapsed_since(&self, start: &dyn EventApi) -> Result<Duration> {
        let seconds =
            D::wait(&self.mark.submission)? - D::wait(&own::<Self>(start)?.mark.submission)?;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }
}
