//! Streams: when batches begin, are submitted and are recycled.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ash::vk;

use super::batch::{Batch, STAGING_PIECE, Stage};
use super::device::Context;
use super::event::{Fence, Timestamp};
use super::memory::{Buffer, Place};
use super::program::Kernel;
use crate::backend::own;
use crate::base::{Error, ErrorKind, Result, fail, locked};
use crate::device::{Address, EventApi, KernelApi, Launch, StreamApi};

/// Batches that are kept for reuse.
const SPARES: usize = 8;

#[derive(Clone)]
pub(super) struct Timeline(Arc<Shared>);

struct Shared {
    context: &'static Context,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    recording: Option<Batch>,
    /// With the number of each, counted from 1.
    running: VecDeque<(u64, Batch)>,
    spare: Vec<Batch>,
    submitted: u64,
    /// Work was lost, so nothing after it can be trusted.
    fault: Option<Error>,
}

impl State {
    /// Keeps the first failure of a submission or a wait.
    fn watch<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if let Err(error) = &outcome {
            self.fault.get_or_insert(error.clone());
            self.recording = None;
            self.running.iter_mut().for_each(|(_, batch)| batch.cancel_downloads());
        }
        self.check().and(outcome)
    }

    fn fences_up_to(&self, last: u64) -> Vec<Arc<Fence>> {
        let due = self.running.iter().take_while(|(value, _)| *value <= last);
        due.map(|(_, batch)| batch.fence.clone()).collect()
    }

    fn check(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)
    }
}

impl Shared {
    /// Hands the driver what has been recorded, and gives the last batch's number.
    fn submit(&self, state: &mut State) -> Result<u64> {
        if let Some(mut batch) = state.recording.take() {
            let value = state.submitted + 1;
            // SAFETY: the batch was recording, and is kept until it has run.
            state.watch(unsafe { batch.submit() })?;
            state.submitted = value;
            state.running.push_back((value, batch));
        }
        Ok(state.submitted)
    }

    /// Finishes the batches that have run, and gives the last one's number.
    fn recycle(&self, state: &mut State) -> Result<u64> {
        let mut due = 0;
        state.check()?;
        while let Some(fired) = state.running.get(due).map(|(_, batch)| batch.fence.has_fired())
            && state.watch(fired)?
        {
            due += 1;
        }
        for (_, mut batch) in state.running.drain(..due) {
            // SAFETY: its fence shows that the batch has run.
            unsafe { batch.finish() };
            if state.spare.len() < SPARES {
                state.spare.push(batch);
            }
        }
        Ok(state.submitted - state.running.len() as u64)
    }

    /// Blocks until the batches up to `value` have run, while other threads go on recording.
    fn wait(&self, value: u64) -> Result<()> {
        let fences = locked(&self.state).fences_up_to(value);
        let outcome = fences.into_iter().try_for_each(|fence| fence.wait());
        let mut state = locked(&self.state);
        state.watch(outcome)?;
        self.recycle(&mut state).map(drop)
    }

    /// The batch that is recording, which is begun if there is none.
    fn batch<'a>(&self, state: &'a mut State) -> Result<&'a mut Batch> {
        let batch = match state.recording {
            Some(ref mut batch) => return Ok(batch),
            None => {
                self.recycle(state)?;
                let mut batch = state.spare.pop().map_or_else(|| Batch::new(self.context), Ok)?;
                // SAFETY: the batch is new, or has run.
                unsafe { batch.begin() }?;
                batch
            }
        };
        Ok(state.recording.insert(batch))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut state = locked(&self.state);
        // On a lost device nothing is running. After a lack of memory, batches may still be.
        let outcome = state.running.iter().try_for_each(|(_, batch)| batch.fence.wait());
        if outcome.is_err_and(|error| *error.kind() == ErrorKind::OUT_OF_MEMORY) {
            std::mem::forget(std::mem::take(&mut state.running));
        }
    }
}

impl Timeline {
    pub(super) fn new(context: &'static Context) -> Result<Self> {
        Ok(Self(Arc::new(Shared { context, state: Mutex::default() })))
    }

    /// Adds to the current batch, and submits that if it is then full.
    pub(super) fn extend(&self, add: impl FnOnce(&mut Batch) -> Result<()>) -> Result<()> {
        let mut state = locked(&self.0.state);
        let batch = self.0.batch(&mut state)?;
        let outcome = add(batch);
        if batch.is_full() {
            self.0.submit(&mut state)?;
        }
        outcome
    }

    pub(super) fn flush(&self) -> Result<u64> {
        self.0.submit(&mut locked(&self.0.state))
    }

    /// Whether everything enqueued has run, so that the host may do the next copy itself.
    fn is_idle(&self) -> Result<bool> {
        let mut state = locked(&self.0.state);
        if state.recording.is_none() && !state.running.is_empty() {
            self.0.recycle(&mut state)?;
        }
        state.check().map(|()| state.recording.is_none() && state.running.is_empty())
    }

    /// # Safety
    /// Both ranges are in bounds, distinct, and valid until the stream has passed the copy.
    unsafe fn copy_between(&self, from: Place, to: Place, bytes: usize) -> Result<()> {
        self.extend(|batch| {
            // SAFETY: the ranges are in bounds, distinct, and kept until this batch has run.
            unsafe { batch.copy(from, to, bytes) };
            Ok(())
        })
    }

    /// Stages a copy in pieces, given as offset and size, with at most three in memory at once.
    fn in_pieces(
        &self,
        bytes: usize,
        copy: impl Fn(&mut Batch, usize, usize) -> Result<()>,
    ) -> Result<()> {
        (0..bytes).step_by(STAGING_PIECE).enumerate().try_for_each(|(piece, start)| {
            if piece > 2 {
                self.0.wait(self.flush()? - 2)?;
            }
            self.extend(|batch| copy(batch, start, STAGING_PIECE.min(bytes - start)))
        })
    }
}

impl StreamApi for Timeline {
    unsafe fn upload(&self, from: *const u8, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: `to` is in this device's memory, which stays live until the upload has run.
        let (buffer, offset) = (unsafe { Buffer::behind(to) }, to.offset);
        if let Some(mapping) = buffer.direct_access(vk::MemoryPropertyFlags::empty())
            && self.is_idle()?
        {
            // SAFETY: `from` holds `bytes`, which fit the mapped buffer at `offset`. The stream is
            // idle, so no earlier command is left to use the range.
            unsafe { from.copy_to_nonoverlapping(mapping.add(offset).as_ptr(), bytes) };
            return Ok(());
        }
        if let Some(pinned) = self.0.context.find_pinned(from, bytes) {
            // SAFETY: `pinned` is `from`'s range in its own buffer; it and `to` outlast the copy.
            return unsafe { self.copy_between(pinned, buffer.at(offset), bytes) };
        }
        self.in_pieces(bytes, |batch, start, len| {
            let (staging, mapping) = batch.stage(len)?;
            // SAFETY: the piece is within the caller's ranges, and the staging memory is as long.
            unsafe {
                from.add(start).copy_to_nonoverlapping(mapping.as_ptr(), len);
                batch.copy(staging, buffer.at(offset + start), len);
            }
            Ok(())
        })
    }

    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: `from` has a handle of this device, which is kept until the download has run.
        let (buffer, offset) = (unsafe { Buffer::behind(from) }, from.offset);
        // Reading memory that is not cached is slower than staging it.
        if let Some(mapping) = buffer.direct_access(vk::MemoryPropertyFlags::HOST_CACHED)
            && self.is_idle()?
        {
            // SAFETY: the mapping covers `bytes` at `offset`, and `to` has room for them. Every
            // batch has run, and each ends with a barrier for the host.
            unsafe { mapping.add(offset).as_ptr().copy_to_nonoverlapping(to, bytes) };
            return Ok(());
        }
        if let Some(pinned) = self.0.context.find_pinned(to, bytes) {
            // SAFETY: `find_pinned` checked that `to` is within one buffer, and the runtime keeps
            // both ranges until the copy has run.
            return unsafe { self.copy_between(buffer.at(offset), pinned, bytes) };
        }
        self.in_pieces(bytes, |batch, start, len| {
            let (staging, mapping) = batch.stage(len)?;
            // SAFETY: the piece is within the caller's ranges, and the staging memory is as long.
            unsafe {
                batch.copy(buffer.at(offset + start), staging, len);
                batch.deliver_later(mapping, to.add(start), len);
            }
            Ok(())
        })
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: `place` only gets `from` and `to`, whose handles are this device's and live.
        let place = |address| unsafe { Buffer::behind(address) }.at(address.offset);
        // SAFETY: the runtime keeps both ranges, in bounds and apart, until the copy has run.
        unsafe { self.copy_between(place(from), place(to), bytes) }
    }

    unsafe fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        let (device, size) = (&self.0.context.device, bytes.next_multiple_of(4) as u64);
        self.extend(|batch| {
            let commands = batch.next_command(Stage::Transfer);
            // SAFETY: `commands` is recording, and `to` starts a live buffer whose size is a
            // multiple of 128, which leaves room for rounding up to whole words.
            unsafe {
                device.cmd_fill_buffer(commands, Buffer::behind(to).raw, to.offset as u64, size, 0)
            };
            Ok(())
        })
    }

    unsafe fn launch(&self, kernel: &dyn KernelApi, launch: &Launch<'_>) -> Result<()> {
        let kernel = own::<Kernel>(kernel)?;
        // SAFETY: `extend` lends a batch that is recording, and `launch` requires a kernel of this
        // device with arguments that match it.
        self.extend(|batch| unsafe { kernel.dispatch(batch, launch) })
    }

    fn record(&self) -> Result<Box<dyn EventApi>> {
        let context = self.0.context;
        let keeps_time = context.adapter.timestamp_bits > 0;
        let timestamp = keeps_time.then(|| Timestamp::new(context).map(Arc::new)).transpose()?;
        let mut state = locked(&self.0.state);
        if let Some(timestamp) = &timestamp {
            self.0.batch(&mut state)?.write_timestamp(timestamp.clone());
        }
        let value = self.0.submit(&mut state)?;
        Ok(Box::new(Point { timeline: self.clone(), value, timestamp }))
    }

    fn wait(&self, event: &dyn EventApi) -> Result<()> {
        own::<Point>(event)?;
        // The event's batch is already on the one queue, and each later command has a barrier. The
        // new batch keeps the host from taking the stream for idle.
        self.extend(|_| Ok(()))
    }

    fn synchronize(&self) -> Result<()> {
        if let Ok(true) = self.is_idle() {
            return Ok(());
        }
        // A failure is kept for the wait to report, after the work that did get submitted.
        let _ = self.flush();
        let submitted = locked(&self.0.state).submitted;
        self.0.wait(submitted)
    }
}

/// The end of a batch that has been submitted.
struct Point {
    timeline: Timeline,
    value: u64,
    timestamp: Option<Arc<Timestamp>>,
}

impl EventApi for Point {
    fn is_complete(&self) -> Result<bool> {
        let shared = &self.timeline.0;
        Ok(shared.recycle(&mut locked(&shared.state))? >= self.value)
    }

    fn synchronize(&self) -> Result<()> {
        self.timeline.0.wait(self.value)
    }

    fn elapsed_since(&self, start: &dyn EventApi) -> Result<Duration> {
        match (&self.timestamp, &own::<Self>(start)?.timestamp) {
            (Some(end), Some(start)) => end.since(start),
            _ => fail!(UNSUPPORTED, "the device's queue has no timestamps"),
        }
    }
}
