//! Idle blocks by size class. Each thread has a shard that it tries first.

use std::sync::Arc;

use super::RawBlock;
use crate::base::thread_slot;
use crate::device::queue::{Clock, Fence, Queue};

pub(super) const SHARDS: usize = 16;

pub(super) struct Idle {
    pub(super) block: RawBlock,
    pub(super) fence: Fence,
}

#[derive(Default)]
struct Bin {
    /// Blocks that no stream was using when they came back: on the host, all of them.
    ready: Vec<RawBlock>,
    fenced: Vec<Idle>,
    /// The pool's count of fresh allocations when a block last came back.
    last_use: u64,
}

#[repr(align(128))]
pub(super) struct Shard {
    bins: Vec<Bin>,
    pub(super) idle_bytes: usize,
    /// This shard's part of the limit; never less than `idle_bytes`.
    pub(super) credit: usize,
}

impl Shard {
    pub(super) const EMPTY: Self = Self { bins: Vec::new(), idle_bytes: 0, credit: 0 };

    /// When each class that has idle blocks was last used, and the class.
    pub(super) fn filled(&self) -> impl Iterator<Item = (u64, usize)> {
        let bins = self.bins.iter().zip(0..);
        bins.filter(|(bin, _)| bin.ready.len() + bin.fenced.len() > 0)
            .map(|(bin, class)| (bin.last_use, class))
    }

    #[inline(always)]
    pub(super) fn take_ready(&mut self, class: usize) -> Option<RawBlock> {
        let block = self.bins.get_mut(class)?.ready.pop()?;
        self.idle_bytes -= block.capacity;
        Some(block)
    }

    pub(super) fn take(&mut self, class: usize, viewer: Option<&Arc<Clock>>) -> Option<RawBlock> {
        self.take_ready(class).or_else(|| {
            let fenced = &mut self.bins.get_mut(class)?.fenced;
            let position = fenced.iter().rposition(|idle| idle.fence.has_passed(viewer))?;
            let block = fenced.swap_remove(position).block;
            self.idle_bytes -= block.capacity;
            Some(block)
        })
    }

    /// Whether fewer blocks of `class` can be taken than have to wait. Only the newest are looked at.
    pub(super) fn is_mostly_fenced(&self, class: usize, viewer: Option<&Arc<Clock>>) -> bool {
        let Bin { ready, fenced, .. } = &self.bins[class];
        let sample = &fenced[fenced.len().saturating_sub(64)..];
        let waiting = sample.iter().filter(|idle| !idle.fence.has_passed(viewer)).count();
        2 * waiting > ready.len() + sample.len()
    }

    /// How many blocks of `class` one of `queues` has yet to pass.
    pub(super) fn waiting_for(&self, class: usize, queues: &[Arc<Queue>]) -> usize {
        let fenced = self.bins.get(class).into_iter().flat_map(|bin| &bin.fenced);
        fenced.filter(|idle| queues.iter().any(|queue| idle.fence.waits_for(queue))).count()
    }

    /// Keeps a block if that needs neither more credit nor more memory.
    #[inline(always)]
    pub(super) fn put_ready(&mut self, block: &RawBlock, now: u64) -> bool {
        let bin = self.bins.get_mut(block.class);
        let has_credit = self.idle_bytes + block.capacity <= self.credit;
        let Some(bin) = bin.filter(|bin| has_credit && bin.ready.len() < bin.ready.capacity())
        else {
            return false;
        };
        bin.ready.push(*block);
        bin.last_use = now;
        self.idle_bytes += block.capacity;
        true
    }

    pub(super) fn put(&mut self, idle: Idle, now: u64) {
        let class = idle.block.class;
        if self.bins.len() <= class {
            self.bins.resize_with(class + 1, Bin::default);
        }
        self.idle_bytes += idle.block.capacity;
        let bin = &mut self.bins[class];
        bin.last_use = now;
        if idle.fence.has_passed(None) { bin.ready.push(idle.block) } else { bin.fenced.push(idle) }
    }

    pub(super) fn evict(&mut self, class: usize) -> Option<Idle> {
        let bin = &mut self.bins[class];
        let idle = bin
            .ready
            .pop()
            .map(|block| Idle { block, fence: Fence::default() })
            .or_else(|| bin.fenced.pop())?;
        self.idle_bytes -= idle.block.capacity;
        Some(idle)
    }
}

#[inline(always)]
pub(super) fn own_shard() -> usize {
    thread_slot().unwrap_or(0) % SHARDS
}
