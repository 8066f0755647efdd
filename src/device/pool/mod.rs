//! The pooling allocator behind tensors, model storage and workspaces, on every device.
//!
//! Idle blocks sit in shards, and each thread has a shard of its own to try first. A shard holds
//! credit from the pool's limit in advance, so the common path writes to nothing shared.

mod graphs;
mod lending;
mod shard;
mod size_class;
mod stack;

// `stack` takes its atomics from here, so that the model checker can supply others.
use std::sync::atomic as sync;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use dlpack_rs::ffi::DLDeviceType as dl;
pub(super) use lending::WORKSPACE_STACKS;
use shard::{Idle, SHARDS, Shard, own_shard};
use size_class::STEPS_PER_DOUBLING;
pub(super) use stack::Stack;

use super::memory::MemoryStats;
use super::stream::Stream;
use super::visitors::Wait;
use super::{ALLOCATION_ALIGNMENT, Address, Clock, Descriptor, DeviceState, MemoryKind};
use crate::base::{Device, ErrorKind, Lock, Result, ensure, meter};

/// The class of a block that is not to be pooled.
const UNPOOLED: usize = usize::MAX;
/// The class of a block that a graph uses too; see `graphs`.
const IN_GRAPH: usize = usize::MAX - 1;
/// How many blocks of a size may wait for streams that cannot be asked, before the device is waited for.
const MOST_STRANDED: usize = 8;
const DEFAULT_LIMIT: usize = 512 << 20;

/// How a block will be used, which decides what may be recycled for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// By any stream, so it must be idle.
    General,
    /// First by the current stream, which may still be running the block's last user.
    InStreamOrder,
    /// For weights: sized exactly, and given back to the system as soon as it is dropped.
    Lasting,
}

/// Memory on loan from a pool. Host memory is initialised, though not to any particular value.
pub(crate) struct Block {
    raw: RawBlock,
    arena: Arena,
    /// What a model's call was charged for it.
    charged: usize,
}

impl Block {
    /// What a tensor's `data` is set to.
    #[inline]
    pub(crate) fn data(&self) -> *mut c_void {
        self.raw.data.as_ptr()
    }

    /// The device that the memory is on, or pinned for.
    #[inline]
    pub(crate) fn device(&self) -> Device {
        self.arena.device_state.device
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        meter::refund(self.charged);
        self.arena.give_back(&self.raw);
    }
}

/// A block that goes back to the system as soon as the streams that could not be waited for allow.
struct Overdue {
    block: RawBlock,
    arena: Arena,
}

impl Drop for Overdue {
    fn drop(&mut self) {
        self.arena.pool.overdue.fetch_sub(self.block.capacity, Relaxed);
        self.arena.free(self.block);
    }
}

#[derive(Clone, Copy)]
struct RawBlock {
    data: NonNull<c_void>,
    capacity: usize,
    /// A whole word, as blocks are copied just after being written, which narrower fields stall.
    class: usize,
}

// SAFETY: device handles and host memory are not tied to a thread.
unsafe impl Send for RawBlock {}
// SAFETY: a shared block only gives out its address.
unsafe impl Sync for RawBlock {}

pub(crate) struct Pool {
    kind: MemoryKind,
    shards: [Lock<Shard>; SHARDS],
    limit: AtomicUsize,
    /// The sum of the shards' credit.
    credit: AtomicUsize,
    /// Bytes that the device has given out, idle or not.
    held: AtomicUsize,
    /// The part of `held` that is [`Overdue`].
    overdue: AtomicUsize,
    peak: AtomicUsize,
    allocations: AtomicU64,
    /// The real blocks behind those of the class `IN_GRAPH`.
    graphs: Mutex<graphs::Graphs>,
}

impl Pool {
    pub(super) fn new(kind: MemoryKind, device_memory: Option<u64>) -> Self {
        let limit =
            device_memory.map_or(DEFAULT_LIMIT, |total| DEFAULT_LIMIT.max(total as usize / 4));
        Self {
            kind,
            shards: [const { Lock::new(Shard::EMPTY) }; SHARDS],
            limit: limit.into(),
            credit: 0.into(),
            held: 0.into(),
            overdue: 0.into(),
            peak: 0.into(),
            allocations: 0.into(),
            graphs: Mutex::default(),
        }
    }
}

/// One of a device's pools, together with the device.
#[derive(Clone, Copy)]
pub(crate) struct Arena {
    device_state: &'static DeviceState,
    pool: &'static Pool,
}

impl Arena {
    #[inline]
    pub(crate) fn of(device_state: &'static DeviceState) -> Self {
        Self { device_state, pool: &device_state.memory }
    }

    /// Where the memory of tensors on `device` comes from.
    #[inline]
    pub(crate) fn for_device(device: Device) -> Result<Self> {
        let pinner = match device.kind().code() as dl::Type {
            dl::kDLCUDAHost => DeviceState::known(Device::cuda(device.index())),
            dl::kDLROCMHost => DeviceState::known(Device::rocm(device.index())),
            _ => None,
        };
        match pinner.filter(|pinner| pinner.cuda_like.is_some()) {
            Some(pinner) => Ok(Self::pinned(pinner)),
            None => DeviceState::of(device).map(Self::of),
        }
    }

    pub(crate) fn pinned(device_state: &'static DeviceState) -> Self {
        Self { device_state, pool: &device_state.pinned }
    }

    /// A block of at least `bytes`; a real one even if that is zero.
    #[inline(always)]
    pub(crate) fn allocate(self, bytes: usize, purpose: Purpose) -> Result<Block> {
        let charged = meter::charge(bytes)?;
        if self.device_state.device.is_host()
            && purpose != Purpose::Lasting
            && bytes <= isize::MAX as usize
        {
            let ready =
                self.pool.shards[own_shard()].lock().take_ready(size_class::class_of(bytes));
            if let Some(raw) = ready {
                return Ok(Block { raw, arena: self, charged });
            }
        }
        let raw = self.allocate_slowly(bytes, purpose).inspect_err(|_| meter::refund(charged))?;
        Ok(Block { raw, arena: self, charged })
    }

    #[inline(never)]
    fn allocate_slowly(self, bytes: usize, purpose: Purpose) -> Result<RawBlock> {
        if self.device_state.device.is_host() {
            return self.search_or_allocate(bytes, purpose, None);
        }
        let stream = Stream::current_on(self.device_state)?;
        if stream.is_capturing() {
            return self.allocate_for_graph(bytes, purpose, &stream);
        }
        let is_in_order = purpose == Purpose::InStreamOrder && self.pool.kind == MemoryKind::Device;
        let block = self.search_or_allocate(bytes, purpose, is_in_order.then(|| stream.clock()))?;
        if self.uses_descriptors() {
            // SAFETY: `allocate_fresh` made `data` a descriptor, and nobody else has the block.
            unsafe { block.data.cast::<Descriptor>().as_mut().len = bytes };
        }
        Ok(block)
    }

    /// `viewer` is the stream that will use the block first, if it may still be running its last user.
    fn search_or_allocate(
        self,
        bytes: usize,
        purpose: Purpose,
        viewer: Option<&Arc<Clock>>,
    ) -> Result<RawBlock> {
        let device = self.device_state.device;
        ensure!(
            bytes <= isize::MAX as usize / 2,
            OUT_OF_MEMORY,
            "cannot allocate {bytes} bytes on {device}"
        );
        let exact = bytes.max(1).next_multiple_of(ALLOCATION_ALIGNMENT);
        let class = size_class::class_of(bytes);
        let rounded = size_class::size_of(class);
        let poolable = purpose != Purpose::Lasting && rounded <= self.pool.limit.load(Relaxed);
        let search = || poolable.then(|| self.search(class, viewer)).flatten();
        if let Some(block) = search().or_else(|| self.collect_from_graphs().then(search)?) {
            return Ok(block);
        }
        let attempt = || match poolable {
            true => self.allocate_fresh(rounded, class),
            false => self.allocate_fresh(exact, UNPOOLED),
        };
        let exhausted = |outcome: &Result<RawBlock>| {
            outcome.as_ref().is_err_and(|error| *error.kind() == ErrorKind::OUT_OF_MEMORY)
        };
        let mut outcome = attempt();
        if exhausted(&outcome) && !self.device_state.is_capturing() {
            self.device_state.spares.release(device);
            self.device_state.quiesce();
            self.shrink_to(0);
            outcome = attempt();
        }
        if exhausted(&outcome) && poolable && exact < rounded {
            outcome = self.allocate_fresh(exact, UNPOOLED);
        }
        outcome.map_err(|error| {
            error.context(format_args!("cannot allocate {bytes} bytes on {device}"))
        })
    }

    /// Looks in every shard for a block of `class`, or of up to twice that size.
    fn search(self, class: usize, viewer: Option<&Arc<Clock>>) -> Option<RawBlock> {
        let (device_state, classes) = (self.device_state, class..=class + STEPS_PER_DOUBLING);
        let scan = || {
            (own_shard()..).take(SHARDS).find_map(|shard| {
                let mut shard = self.pool.shards[shard % SHARDS].lock();
                let block = classes.clone().find_map(|class| shard.take(class, viewer))?;
                Some((block, shard.is_mostly_fenced(block.class, viewer)))
            })
        };
        // Streams are asked before the last block goes. Asking only then would add one each time round.
        let found = scan();
        if matches!(found, Some((_, false)))
            || device_state.device.is_host()
            || device_state.is_capturing()
        {
            return found.map(|(block, _)| block);
        }
        let mut queues = device_state.queues();
        queues.iter().for_each(|queue| queue.poll());
        queues.retain(|queue| !queue.is_within_reach());
        let found = found.or_else(scan).or_else(|| {
            let waiting = |shard: &'static Lock<Shard>| shard.lock().waiting_for(class, &queues);
            let stranded: usize = self.pool.shards.iter().map(waiting).sum();
            (stranded >= MOST_STRANDED).then(|| device_state.catch_up(Wait::Optional))?;
            scan()
        });
        found.map(|(block, _)| block)
    }

    fn uses_descriptors(self) -> bool {
        self.pool.kind == MemoryKind::Device && self.device_state.device.uses_descriptors()
    }

    fn allocate_fresh(self, capacity: usize, class: usize) -> Result<RawBlock> {
        let mut data = self.device_state.api.allocate(capacity, self.pool.kind)?;
        if self.uses_descriptors() {
            let descriptor =
                Descriptor { address: Address { handle: data.as_ptr(), offset: 0 }, len: capacity };
            data = NonNull::from(Box::leak(Box::new(descriptor))).cast();
        }
        self.pool.allocations.fetch_add(1, Relaxed);
        self.pool.peak.fetch_max(self.pool.held.fetch_add(capacity, Relaxed) + capacity, Relaxed);
        Ok(RawBlock { data, capacity, class })
    }

    #[inline(always)]
    fn give_back(self, block: &RawBlock) {
        let now = self.pool.allocations.load(Relaxed);
        if !(self.device_state.device.is_host()
            && self.pool.shards[own_shard()].lock().put_ready(block, now))
        {
            self.keep_or_release(*block);
        }
    }

    #[inline(never)]
    fn keep_or_release(self, block: RawBlock) {
        if block.class == IN_GRAPH {
            return self.leave_to_graph(block);
        }
        let idle = Idle { block, fence: self.device_state.fence() };
        if block.class == UNPOOLED {
            return self.release(idle);
        }
        let mut shard = self.pool.shards[own_shard()].lock();
        if shard.idle_bytes + block.capacity <= shard.credit {
            return shard.put(idle, self.pool.allocations.load(Relaxed));
        }
        drop(shard);
        self.keep_on_new_credit(idle);
    }

    #[cold]
    fn keep_on_new_credit(self, idle: Idle) {
        let size = idle.block.capacity;
        let granted = self.take_credit(size) || {
            let limit = self.pool.limit.load(Relaxed);
            self.shrink_to(limit.checked_sub(size).unwrap_or(limit));
            self.take_credit(size)
        };
        if granted { self.keep_with_credit(idle) } else { self.release(idle) }
    }

    fn take_credit(self, size: usize) -> bool {
        let within = |raised: &usize| *raised <= self.pool.limit.load(Relaxed);
        let raise = |credit: usize| Some(credit + size).filter(within);
        self.pool.credit.fetch_update(Relaxed, Relaxed, raise).is_ok()
    }

    /// Keeps a block for which credit has been taken.
    fn keep_with_credit(self, idle: Idle) {
        let mut shard = self.pool.shards[own_shard()].lock();
        shard.credit += idle.block.capacity;
        shard.put(idle, self.pool.allocations.load(Relaxed));
    }

    pub(super) fn stats(self) -> MemoryStats {
        let Self { device_state, pool } = self;
        self.collect_from_graphs();
        // Blocks move between shards during the count, but the credit bounds their sum throughout.
        let idle_bytes = pool
            .shards
            .iter()
            .map(|shard| shard.lock().idle_bytes)
            .chain([self.idle_bytes_on_stacks()])
            .sum::<usize>()
            .min(pool.credit.load(Relaxed));
        MemoryStats {
            in_use: pool.held.load(Relaxed).saturating_sub(idle_bytes),
            pooled: idle_bytes,
            pool_limit: pool.limit.load(Relaxed),
            peak: pool.peak.load(Relaxed),
            allocations: pool.allocations.load(Relaxed),
            staged: device_state.staged_bytes.load(Relaxed),
        }
    }

    #[allow(dead_code, reason = "only CUDA uses it")]
    pub(crate) fn limit(self) -> usize {
        self.pool.limit.load(Relaxed)
    }

    pub(super) fn set_limit(self, bytes: usize) {
        self.pool.limit.store(bytes, Relaxed);
        self.shrink_to(bytes);
    }

    /// Takes back unused credit, then releases the longest-idle blocks until `target` bytes remain.
    pub(super) fn shrink_to(self, target: usize) {
        let pool = self.pool;
        self.recall_stacks();
        self.collect_from_graphs();
        let settle = |shard: &mut Shard| {
            pool.credit.fetch_sub(shard.credit - shard.idle_bytes, Relaxed);
            shard.credit = shard.idle_bytes;
        };
        let mut bins = Vec::new();
        for (index, shard) in pool.shards.iter().enumerate() {
            let mut shard = shard.lock();
            settle(&mut shard);
            bins.extend(shard.filled().map(|(last_use, class)| (last_use, index, class)));
        }
        bins.sort_unstable();
        for (_, index, class) in bins {
            while pool.credit.load(Relaxed) > target {
                let mut shard = pool.shards[index].lock();
                let Some(idle) = shard.evict(class) else { break };
                settle(&mut shard);
                drop(shard);
                self.release(idle);
            }
        }
    }

    #[cold]
    fn release(self, Idle { block, fence }: Idle) {
        let is_much =
            self.pool.overdue.load(Relaxed) + block.capacity > self.pool.limit.load(Relaxed);
        self.device_state.wait_for(&fence, if is_much { Wait::Needed } else { Wait::Optional });
        if fence.has_passed(None) {
            return self.free(block);
        }
        self.pool.overdue.fetch_add(block.capacity, Relaxed);
        self.device_state.retire(Overdue { block, arena: self });
    }

    fn free(self, block: RawBlock) {
        self.pool.held.fetch_sub(block.capacity, Relaxed);
        // SAFETY: this undoes `allocate_fresh`, for a block that no stream or owner uses any more.
        let outcome = unsafe {
            let handle = match self.uses_descriptors() {
                true => NonNull::new_unchecked(
                    Box::from_raw(block.data.cast::<Descriptor>().as_ptr()).address.handle,
                ),
                false => block.data,
            };
            self.device_state.api.free(handle, block.capacity, self.pool.kind)
        };
        self.device_state.keep_fault(outcome, false);
    }
}
