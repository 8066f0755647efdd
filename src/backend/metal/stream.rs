//! A stream is a command queue, and each operation is a command buffer that is committed at once.
//!
//! Nothing is held back, so the application can put its own work on the queue at any point.

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use smallvec::SmallVec;

use super::device::Shared;
use super::driver::{Command, Driver};
use super::memory::{self, BLIT_ALIGNMENT, Staging};
use super::program::Kernel;
use crate::base::{Error, Result, error, locked};
use crate::device::{Address, EventApi, KernelApi, Launch, StreamApi};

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
    readback: Option<Readback<D>>,
    /// The event that this batch waits for.
    gate: Option<Arc<D::Event>>,
}

struct Progress<D: Driver> {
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
            match (D::wait(&batch.submission), batch.readback) {
                (Err(error), _) => _ = self.fault.get_or_insert(error),
                // SAFETY: the GPU has filled the staging buffer, and the host range is still lent.
                (Ok(_), Some(Readback { staging, to, bytes })) => unsafe {
                    staging.contents().copy_to_nonoverlapping(to, bytes)
                },
                (Ok(_), None) => {}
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
    pub(super) fn new(device: &'static Shared<D>, queue: D::Queue) -> Self {
        let progress = Progress { in_flight: VecDeque::new(), retired: 0, fault: None };
        Self { device, queue, progress: Arc::new(Mutex::new(progress)) }
    }

    /// # Safety
    /// The command's buffers are live, and it stays within them.
    unsafe fn submit(
        &self,
        command: Option<Command<'_, D>>,
        readback: Option<Readback<D>>,
        gate: Option<Arc<D::Event>>,
    ) -> Result<Mark<D>> {
        let mut progress = locked(&self.progress);
        progress.retire(0);
        let submission = {
            // A wait is only promised to hold up its own command buffer, so later ones repeat it.
            let gates = progress.in_flight.iter().filter_map(|batch| batch.gate.as_deref());
            let commands: SmallVec<[_; 2]> =
                gates.chain(gate.as_deref()).map(Command::Wait).chain(command).collect();
            // SAFETY: the added waits use no buffer, and `command` stays within live ones.
            Arc::new(unsafe { self.device.driver.commit(&self.queue, &commands) }?)
        };
        progress.in_flight.push_back(Batch { submission: submission.clone(), readback, gate });
        let count = progress.retired + progress.in_flight.len();
        Ok(Mark { progress: self.progress.clone(), submission, count })
    }

    /// # Safety
    /// The command's buffers are live, and it stays within them.
    unsafe fn run(&self, command: Command<'_, D>, readback: Option<Readback<D>>) -> Result<()> {
        // SAFETY: `submit` asks of `command` just what `run` does: live buffers that it stays in.
        unsafe { self.submit(Some(command), readback, None) }.map(drop)
    }
}

impl<D: Driver> Drop for Stream<D> {
    fn drop(&mut self) {
        // An event may outlive the stream, and must not write to host memory that has gone since.
        locked(&self.progress).retire(usize::MAX);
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
            self.run(command, Some(readback))
        })
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: the command touches only the `bytes` at `from` and `to`, both in live buffers.
        memory::copy(self.device, from, to, bytes, |command| unsafe { self.run(command, None) })
    }

    unsafe fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        let bytes = bytes.next_multiple_of(BLIT_ALIGNMENT);
        // SAFETY: `to` starts a live buffer whose size is a multiple of 128, so the rounding fits.
        unsafe { self.run(Command::Zero { to, bytes }, None) }
    }

    unsafe fn launch(&self, kernel: &dyn KernelApi, launch: &Launch<'_>) -> Result<()> {
        let kernel: &Kernel<D> = (kernel as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| error!(VALUE, "expected a Metal kernel"))?;
        // SAFETY: the command binds the launch's own buffers, which the kernel stays within.
        kernel.dispatch(launch, |command| unsafe { self.run(command, None) })
    }

    fn record(&self) -> Result<Box<dyn EventApi>> {
        let signal = Arc::new(self.device.driver.new_event()?);
        // SAFETY: the command uses no buffer.
        let mark = unsafe { self.submit(Some(Command::Signal(&*signal)), None, None) }?;
        Ok(Box::new(Event { mark, signal }))
    }

    fn wait(&self, event: &dyn EventApi) -> Result<()> {
        // SAFETY: there is no command.
        unsafe { self.submit(None, None, Some(Event::<D>::of(event)?.signal.clone())) }.map(drop)
    }

    fn synchronize(&self) -> Result<()> {
        // An empty command buffer also comes after the application's work.
        // SAFETY: there is no command.
        let mark = unsafe { self.submit(None, None, None) };
        mark.inspect_err(|_| locked(&self.progress).retire(usize::MAX))?.wait()
    }

    fn native_handle(&self) -> *mut c_void {
        D::queue_handle(&self.queue)
    }
}

struct Event<D: Driver> {
    mark: Mark<D>,
    signal: Arc<D::Event>,
}

impl<D: Driver> Event<D> {
    fn of(event: &dyn EventApi) -> Result<&Self> {
        (event as &dyn Any).downcast_ref().ok_or_else(|| error!(VALUE, "expected a Metal event"))
    }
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
        let seconds = D::wait(&self.mark.submission)? - D::wait(&Self::of(start)?.mark.submission)?;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }
}
