//! Moves blocks between the host's pool and threads' workspace stacks.
//!
//! A block on a stack holds credit from the pool's limit, lent or not.

use std::sync::atomic::Ordering::Relaxed;

use super::stack::{Kept, Stack};
use super::{Arena, Block, Idle, RawBlock, UNPOOLED, size_class};
use crate::base::{THREAD_SLOTS, meter};
use crate::device::MemoryKind;
use crate::device::queue::Fence;

/// Beside the work of filling a larger block, the pool's lock costs nothing.
const LARGEST: usize = 2 << 20;

/// By thread slot. In the child, a workspace that another thread was using stays lent.
pub(in crate::device) static WORKSPACE_STACKS: [Stack; THREAD_SLOTS] =
    [const { Stack::new() }; THREAD_SLOTS];

fn raw((data, capacity): Kept) -> RawBlock {
    RawBlock { data, capacity, class: size_class::class_of(capacity) }
}

impl Block {
    /// Leaves a host block that has just been lent on `stack`, in place of one that was too small.
    pub(in crate::device) fn keep_on(self, stack: &Stack) -> Result<(), Self> {
        let Self { raw: RawBlock { data, capacity, class }, arena, .. } = self;
        if class == UNPOOLED || capacity > LARGEST || !arena.take_credit(capacity) {
            return Err(self);
        }
        let Some(displaced) = stack.push_new((data, capacity)) else {
            arena.pool.credit.fetch_sub(capacity, Relaxed);
            return Err(self);
        };
        meter::refund(self.charged);
        std::mem::forget(self);
        displaced.into_iter().for_each(|kept| arena.receive(kept));
        Ok(())
    }
}

impl Arena {
    fn receive(self, kept: Kept) {
        self.keep_with_credit(Idle { block: raw(kept), fence: Fence::default() });
    }

    /// Only the host's pool has any.
    fn stacks(self) -> impl Iterator<Item = &'static Stack> {
        let is_host = self.device_state.device.is_host() && self.pool.kind == MemoryKind::Device;
        let all = if is_host { &WORKSPACE_STACKS[..] } else { &[] };
        all.iter().filter(|stack| stack.kept_bytes() > 0)
    }

    /// While any block of a stack is lent, all count as in use.
    pub(super) fn idle_bytes_on_stacks(self) -> usize {
        self.stacks().filter(|stack| stack.lent() == 0).map(Stack::kept_bytes).sum()
    }

    /// Moves the stacks' blocks to the shards, now or when their kernels have ended.
    pub(super) fn recall_stacks(self) {
        self.stacks().for_each(|stack| stack.recall(|kept| self.receive(kept)));
    }

    /// Does what a recall asked of the owner of `stack`.
    pub(in crate::device) fn answer_recall(self, stack: &Stack) {
        stack.recall(|kept| self.receive(kept));
        let limit = self.pool.limit.load(Relaxed);
        if self.pool.credit.load(Relaxed) > limit {
            self.shrink_to(limit);
        }
    }

    /// The blocks of `stack` that are still lent, as ordinary ones.
    pub(in crate::device) fn take_lent(self, stack: &Stack) -> Vec<Block> {
        let block = |kept: Kept| {
            self.pool.credit.fetch_sub(kept.1, Relaxed);
            Block { raw: raw(kept), arena: self, charged: 0 }
        };
        stack.take_lent().into_iter().map(block).collect()
    }
}
