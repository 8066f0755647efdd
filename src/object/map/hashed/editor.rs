//! Adding to and removing from a hashed map in place.

use std::mem::MaybeUninit;

use super::{BLOCK, Block, CONTINUES, EMPTY, JUMPS, NO_SLOT, Slot, home, spread};
use crate::object::map::{Cell, Key, Pair, has_known_hash};

/// A hashed map that is being changed.
pub(in crate::object::map) struct Editor<'a> {
    cell: &'a mut Cell,
    blocks: &'a mut [Block],
}

impl<'a> Editor<'a> {
    /// # Safety
    /// `cell` belongs to a map in this layout, which nothing else uses for `'a`.
    pub(in crate::object::map) unsafe fn new(cell: &'a mut Cell) -> Self {
        let count = (cell.slots as usize).div_ceil(BLOCK);
        // SAFETY: there is a block for every sixteen slots.
        Self { blocks: unsafe { std::slice::from_raw_parts_mut(cell.data.cast(), count) }, cell }
    }

    fn state(&mut self, at: usize) -> &mut u8 {
        &mut self.blocks[at / BLOCK].states[at % BLOCK]
    }

    fn room(&mut self, at: usize) -> &mut MaybeUninit<Slot> {
        &mut self.blocks[at / BLOCK].slots[at % BLOCK]
    }

    fn slot(&mut self, at: usize) -> &mut Slot {
        assert_ne!(*self.state(at), EMPTY);
        // SAFETY: only an empty slot is uninitialised.
        unsafe { self.room(at).assume_init_mut() }
    }

    fn take(&mut self, at: usize) -> Slot {
        // SAFETY: `slot` checks that it is occupied, and it is then marked as empty.
        let slot = unsafe { std::ptr::read(self.slot(at)) };
        *self.state(at) = EMPTY;
        slot
    }

    /// Fills an empty slot, and points its neighbours in insertion order at it.
    fn put(&mut self, at: usize, state: u8, slot: Slot) {
        let (previous, next) = (slot.previous, slot.next);
        self.room(at).write(slot);
        *self.state(at) = state;
        self.join(previous, at as u64);
        self.join(at as u64, next);
    }

    fn join(&mut self, previous: u64, next: u64) {
        match previous {
            NO_SLOT => self.cell.first = next,
            at => self.slot(at as usize).next = next,
        }
        match next {
            NO_SLOT => self.cell.last = previous,
            at => self.slot(at as usize).previous = previous,
        }
    }

    fn home_of(&self, key: &Key<'_>) -> usize {
        home(spread(key), self.cell.slots as usize)
    }

    /// The slots of the chain that starts at `home`, if one does.
    fn chain(&mut self, home: usize) -> Vec<usize> {
        let (first, slots) =
            (Some(home).filter(|at| *self.state(*at) & CONTINUES == 0), self.cell.slots);
        let next = |at: &usize| {
            let jump = JUMPS.get(usize::from(*self.state(*at) & !CONTINUES));
            Some((at + jump.filter(|jump| **jump > 0)?) % slots as usize)
        };
        std::iter::successors(first, next).collect()
    }

    /// Empty slots in which `count` entries can follow `end`, each with the code of the jump to it.
    fn spare(&mut self, mut end: usize, count: usize) -> Option<Vec<(u8, usize)>> {
        let (mut found, slots) = (Vec::<(u8, usize)>::new(), self.cell.slots as usize);
        while found.len() < count {
            let mut jumps = (1..JUMPS.len()).map(|code| (code as u8, (end + JUMPS[code]) % slots));
            let next = jumps.find(|(_, at)| {
                *self.state(*at) == EMPTY && found.iter().all(|(_, taken)| taken != at)
            })?;
            found.push(next);
            end = next.1;
        }
        Some(found)
    }

    /// Makes `code` the jump out of the slot `at`.
    fn lead_on(&mut self, at: usize, code: u8) {
        *self.state(at) = *self.state(at) & CONTINUES | code;
    }

    /// Moves the rest of another home's chain out of the way, from the slot `at` on.
    fn vacate(&mut self, at: usize) -> Option<()> {
        let slots = self.cell.slots as usize;
        let intruder = Some(self.slot(at).entry[0].view()).filter(|key| has_known_hash(key))?;
        let its_home = home(spread(&Key::of(intruder)), slots);
        let chain = self.chain(its_home);
        let (staying, moving) = chain.split_at(chain.iter().position(|slot| *slot == at)?);
        let mut end = *staying.last()?;
        for (from, (code, to)) in moving.iter().zip(self.spare(end, moving.len())?) {
            let slot = self.take(*from);
            self.put(to, CONTINUES, slot);
            self.lead_on(end, code);
            end = to;
        }
        Some(())
    }

    /// Adds an entry with a new key, or hands it back if the table must grow first.
    pub(in crate::object::map) fn add(&mut self, entry: Pair) -> Result<(), Pair> {
        let home = self.home_of(&Key::of(entry[0].view()));
        let is_intruded = *self.state(home) != EMPTY && *self.state(home) & CONTINUES != 0;
        if self.cell.len * 4 >= self.cell.slots * 3 || is_intruded && self.vacate(home).is_none() {
            return Err(entry);
        }
        let (at, state) = match self.chain(home).pop() {
            None => (home, 0),
            Some(end) => {
                let Some(&[(code, at)]) = self.spare(end, 1).as_deref() else { return Err(entry) };
                self.lead_on(end, code);
                (at, CONTINUES)
            }
        };
        self.put(at, state, Slot { entry, previous: self.cell.last, next: NO_SLOT });
        self.cell.len += 1;
        Ok(())
    }

    pub(in crate::object::map) fn remove(&mut self, key: &Key<'_>) -> Option<Pair> {
        let mut chain = self.chain(self.home_of(key));
        let at = *chain.iter().find(|at| Key::of(self.slot(**at).entry[0].view()) == *key)?;
        let (state, gone) = (*self.state(at), self.take(at));
        self.join(gone.previous, gone.next);
        // The chain's last entry fills the gap.
        if let Some(last) = chain.pop().filter(|last| *last != at) {
            let slot = self.take(last);
            self.put(at, state, slot);
        }
        if let Some(end) = chain.pop() {
            self.lead_on(end, 0);
        }
        self.cell.len -= 1;
        Some(gone.entry)
    }
}
