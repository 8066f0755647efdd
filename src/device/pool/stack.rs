//! A few host blocks that one thread lends to its kernels again and again.
//!
//! Only the outermost request takes a locked instruction. Any thread can recall the blocks while none
//! is lent; otherwise the owner is told to do so afterwards. `tests/crates/interleavings` checks this.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::sync::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

const SLOTS: usize = 8;
/// The state while the blocks are being recalled.
const RECALLING: u32 = u32::MAX;

/// A block's address and capacity.
pub(super) type Kept = (NonNull<c_void>, usize);

struct Slot {
    data: AtomicPtr<c_void>,
    /// Zero if there is no block.
    capacity: AtomicUsize,
}

impl Slot {
    fn take(&self) -> Option<Kept> {
        let capacity = self.capacity.swap(0, Relaxed);
        NonNull::new(self.data.swap(ptr::null_mut(), Relaxed)).map(|data| (data, capacity))
    }
}

/// Only its owner calls the methods that lend and take back.
#[repr(align(128))]
pub(crate) struct Stack {
    /// A bit for each slot that is lent. Whoever changes it from zero has the slots to itself.
    state: AtomicU32,
    /// A recall found it busy.
    wanted: AtomicBool,
    slots: [Slot; SLOTS],
}

impl Stack {
    pub(crate) const fn new() -> Self {
        Self {
            state: AtomicU32::new(0),
            wanted: AtomicBool::new(false),
            slots: [const {
                Slot { data: AtomicPtr::new(ptr::null_mut()), capacity: AtomicUsize::new(0) }
            }; SLOTS],
        }
    }

    /// The slots that are lent, a bit for each.
    #[inline(always)]
    pub(crate) fn lent(&self) -> u32 {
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
    pub(crate) fn push(&self, bytes: usize) -> Option<*mut c_void> {
        let slot = self.claim(|slot| bytes.max(1) <= slot.capacity.load(Relaxed))?;
        Some(slot.data.load(Relaxed))
    }

    /// Keeps a block that has just been lent, if a slot is free, and gives what that slot had.
    pub(super) fn push_new(&self, (data, capacity): Kept) -> Option<Option<Kept>> {
        let slot = self.claim(|_| true)?;
        let displaced = slot.take();
        slot.data.store(data.as_ptr(), Relaxed);
        slot.capacity.store(capacity, Relaxed);
        Some(displaced)
    }

    /// Takes back the block at `data`, if it was lent from here.
    #[inline(always)]
    pub(crate) fn pop(&self, data: *mut c_void) -> bool {
        let lent = self.lent();
        let mut left = lent;
        // Kernels free in reverse order.
        while let Some(index) = left.checked_ilog2() {
            left ^= 1 << index;
            if self.slots[index as usize % SLOTS].data.load(Relaxed) == data {
                self.state.store(lent ^ 1 << index, Release);
                return true;
            }
        }
        false
    }

    /// Takes back every block but those that an earlier [`lent`](Self::lent) gave.
    pub(crate) fn pop_all_but(&self, kept: u32) {
        if let lent @ 1.. = self.lent() {
            self.state.store(lent & kept, Release);
        }
    }

    /// Gives up the blocks that are still lent.
    pub(super) fn take_lent(&self) -> Vec<Kept> {
        let lent = self.lent();
        let slots = (0..SLOTS).filter(|index| lent & 1 << index != 0);
        let blocks = slots.filter_map(|index| self.slots[index].take()).collect();
        self.pop_all_but(0);
        blocks
    }

    /// Whether a recall is waiting for the owner.
    #[inline(always)]
    pub(crate) fn is_wanted(&self) -> bool {
        self.wanted.load(Relaxed)
    }

    /// Whether the owner, having taken blocks back, should now [`recall`](Self::recall) them itself.
    ///
    /// One that takes the last back at the very moment of a request may only see that next time.
    #[inline(always)]
    pub(crate) fn owes_recall(&self) -> bool {
        self.is_wanted() && self.lent() == 0
    }

    /// Hands every block to `receive` if none is lent, and otherwise asks the owner to.
    pub(super) fn recall(&self, receive: impl FnMut(Kept)) {
        self.wanted.store(true, Relaxed);
        if self.state.compare_exchange(0, RECALLING, AcqRel, Relaxed).is_ok() {
            self.wanted.store(false, Relaxed);
            self.slots.iter().filter_map(Slot::take).for_each(receive);
            self.state.store(0, Release);
        }
    }

    pub(super) fn kept_bytes(&self) -> usize {
        self.slots.iter().map(|slot| slot.capacity.load(Relaxed)).sum()
    }
}
