//! A few host blocks that one thread lends to its kernels again and again.
//!
//! Only the outermost request takes a locked instruction. The blocks hold credit from the pool's
//! limit, and any thread can recall them while none is lent; otherwise the owner does so afterwards.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

use super::{Arena, Block, Idle, RawBlock, UNPOOLED, size_class};
use crate::base::Device;
use crate::device::DeviceState;
use crate::device::queue::Fence;

const SLOTS: usize = 8;
/// Beside the work of filling a larger block, the pool's lock costs nothing.
const LARGEST: usize = 2 << 20;
/// The state while the blocks are being recalled.
const RECALLING: u32 = u32::MAX;

/// Further threads go to the pool each time.
static STACKS: [Stack; 256] = [const { Stack::new() }; 256];
/// How many have ever had an owner.
static USED: AtomicUsize = AtomicUsize::new(0);

struct Slot {
    data: AtomicPtr<c_void>,
    /// Zero if there is no block.
    capacity: AtomicUsize,
}

impl Slot {
    fn take(&self) -> Option<RawBlock> {
        let data = NonNull::new(self.data.swap(ptr::null_mut(), Relaxed))?;
        let capacity = self.capacity.swap(0, Relaxed);
        Some(RawBlock { data, capacity, class: size_class::class_of(capacity) })
    }

    fn empty_into(&self, arena: Arena) {
        if let Some(block) = self.take() {
            arena.keep_with_credit(Idle { block, fence: Fence::default() });
        }
    }
}

/// Only its owner calls the methods that lend and take back.
#[repr(align(128))]
pub(in crate::device) struct Stack {
    /// A bit for each slot that is lent. Whoever changes it from zero has the slots to itself.
    state: AtomicU32,
    /// A recall found it busy.
    wanted: AtomicBool,
    owned: AtomicBool,
    slots: [Slot; SLOTS],
}

impl Stack {
    const fn new() -> Self {
        Self {
            state: AtomicU32::new(0),
            wanted: AtomicBool::new(false),
            owned: AtomicBool::new(false),
            slots: [const {
                Slot { data: AtomicPtr::new(ptr::null_mut()), capacity: AtomicUsize::new(0) }
            }; SLOTS],
        }
    }

    pub(super) fn all() -> &'static [Self] {
        &STACKS[..USED.load(Relaxed)]
    }

    /// A stack for the calling thread, with whatever blocks its last owner left.
    pub(in crate::device) fn adopt() -> Option<&'static Self> {
        let is_free = |stack: &Self| !stack.owned.load(Relaxed) && !stack.owned.swap(true, Acquire);
        let index = STACKS.iter().position(is_free)?;
        USED.fetch_max(index + 1, Relaxed);
        Some(&STACKS[index])
    }

    /// Gives the stack up, and returns the blocks that are still lent.
    pub(in crate::device) fn disown(&self, arena: Arena) -> Vec<Block> {
        let lent = self.lent();
        let slots = (0..SLOTS).filter(|index| lent & 1 << index != 0);
        let blocks = slots.filter_map(|index| self.slots[index].take()).map(|raw| {
            arena.pool.credit.fetch_sub(raw.capacity, Relaxed);
            Block { raw, arena }
        });
        let blocks = blocks.collect();
        self.pop_all_but(0);
        self.owned.store(false, Release);
        blocks
    }

    /// The slots that are lent, a bit for each.
    #[inline(always)]
    pub(in crate::device) fn lent(&self) -> u32 {
        Some(self.state.load(Relaxed)).filter(|state| *state != RECALLING).unwrap_or(0)
    }

    /// Marks the first free slot as lent, if it `suits`.
    #[inline(always)]
    fn claim(&self, suits: impl Fn(&Slot) -> bool) -> Option<&Slot> {
        let state = self.state.load(Relaxed);
        let slot = self.slots.get(state.trailing_ones() as usize).filter(|slot| suits(slot))?;
        if state != 0 {
            self.state.store(state | (state + 1), Relaxed);
            return Some(slot);
        }
        self.state.compare_exchange(0, 1, Acquire, Relaxed).ok()?;
        // A whole recall may have come between.
        if !suits(slot) {
            self.state.store(0, Release);
            return None;
        }
        Some(slot)
    }

    #[inline(always)]
    pub(in crate::device) fn push(&self, bytes: usize) -> Option<*mut c_void> {
        let slot = self.claim(|slot| bytes.max(1) <= slot.capacity.load(Relaxed))?;
        Some(slot.data.load(Relaxed))
    }

    /// Keeps a host block that has just been lent, in place of one that was too small.
    pub(in crate::device) fn push_block(&self, block: Block) -> Result<(), Block> {
        let Block { raw, arena } = block;
        if raw.class == UNPOOLED || raw.capacity > LARGEST || !arena.take_credit(raw.capacity) {
            return Err(block);
        }
        let Some(slot) = self.claim(|_| true) else {
            arena.pool.credit.fetch_sub(raw.capacity, Relaxed);
            return Err(block);
        };
        let _ = ManuallyDrop::new(block);
        slot.empty_into(arena);
        slot.data.store(raw.data.as_ptr(), Relaxed);
        slot.capacity.store(raw.capacity, Relaxed);
        Ok(())
    }

    /// Takes back the block at `data`, if it was lent from here.
    #[inline(always)]
    pub(in crate::device) fn pop(&self, data: *mut c_void) -> bool {
        let lent = self.lent();
        let mut left = lent;
        // Kernels free in reverse order.
        while let Some(index) = left.checked_ilog2() {
            left ^= 1 << index;
            if self.slots[index as usize % SLOTS].data.load(Relaxed) == data {
                self.leave_lent(lent ^ 1 << index);
                return true;
            }
        }
        false
    }

    /// Takes back every block but those that an earlier [`lent`](Self::lent) gave.
    pub(in crate::device) fn pop_all_but(&self, kept: u32) {
        if let lent @ 1.. = self.lent() {
            self.leave_lent(lent & kept);
        }
    }

    #[inline(always)]
    fn leave_lent(&self, lent: u32) {
        self.state.store(lent, Release);
        if lent == 0 && self.wanted.load(Relaxed) {
            self.answer_recall();
        }
    }

    #[cold]
    #[inline(never)]
    fn answer_recall(&self) {
        if let Ok(arena) = DeviceState::of(Device::CPU).map(Arena::of) {
            self.recall(arena);
            let limit = arena.pool.limit.load(Relaxed);
            if arena.pool.credit.load(Relaxed) > limit {
                arena.shrink_to(limit);
            }
        }
    }

    /// Moves the blocks to the shards, now or when the last is taken back.
    ///
    /// An owner that takes the last one back at this very moment may only see the request next time.
    pub(super) fn recall(&self, arena: Arena) {
        self.wanted.store(true, Relaxed);
        if self.state.compare_exchange(0, RECALLING, AcqRel, Relaxed).is_ok() {
            self.wanted.store(false, Relaxed);
            self.slots.iter().for_each(|slot| slot.empty_into(arena));
            self.state.store(0, Release);
        }
    }

    /// While any block is lent, all count as in use.
    pub(super) fn idle_bytes(&self) -> usize {
        let slots = self.slots.iter().filter(|_| self.lent() == 0);
        slots.map(|slot| slot.capacity.load(Relaxed)).sum()
    }
}
