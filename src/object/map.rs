//! Maps. tvm-ffi's C++ headers inline two layouts: we read both and write the simpler one.

use std::ffi::c_void;
use std::slice;

use super::array::release_flat;
use super::{Body, Ref, Value, ValueRef, type_index as ty};
use crate::base::Result;

/// Set in `slots` when the entries are a plain array, searched in order.
const LINEAR: u64 = 1 << 63;
const SLOTS_PER_BLOCK: usize = 16;

type Entry = [Value; 2];

#[repr(C)]
struct Cell {
    data: *mut c_void,
    len: u64,
    slots: u64,
    data_deleter: Option<unsafe extern "C" fn(*mut c_void)>,
}

#[repr(C)]
struct HashedCell {
    base: Cell,
    shift: u32,
    first: u64,
}

#[repr(C)]
struct HashedSlot {
    entry: Entry,
    previous: u64,
    next: u64,
}

#[repr(C)]
struct HashedBlock {
    states: [u8; SLOTS_PER_BLOCK],
    slots: [HashedSlot; SLOTS_PER_BLOCK],
}

#[repr(C)]
struct Map {
    cell: Cell,
    entries: Vec<Entry>,
}

// SAFETY: the cell points into `entries`, whose values are `Send + Sync`.
unsafe impl Send for Map {}
// SAFETY: as above.
unsafe impl Sync for Map {}

// SAFETY: the cell has tvm-ffi's linear layout for maps.
unsafe impl Body for Map {
    const TYPE_INDEX: i32 = ty::MAP;
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: C++ code with the only reference may have erased entries; `len` counts the rest.
        unsafe { self.entries.set_len(self.entries.len().min(self.cell.len as usize)) };
        release_flat(self.entries.drain(..).flatten());
    }
}

/// What decides whether two keys are the same: a string's content, or else the value's bits.
#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Bits(i32, u64),
}

impl<'a> Key<'a> {
    fn of(value: &'a ValueRef<'_>) -> Self {
        let content = value.text_bytes().map(Self::Text).or_else(|| value.bytes().map(Self::Bytes));
        content.unwrap_or(Self::Bits(value.raw.type_index, value.raw.payload))
    }
}

impl Value {
    /// A map in the given order. Of entries with equal keys, the last one's value stays.
    pub(crate) fn map(pairs: impl IntoIterator<Item = Result<(Value, Value)>>) -> Result<Self> {
        let pairs = pairs.into_iter().collect::<Result<Vec<_>>>()?;
        let mut positions = crate::base::FastMap::default();
        let mut entries = Vec::<Entry>::with_capacity(pairs.len());
        for (key, value) in &pairs {
            let position = *positions.entry(Key::of(key.view())).or_insert(entries.len());
            match entries.get_mut(position) {
                Some(entry) => entry[1] = value.clone(),
                None => entries.push([key.clone(), value.clone()]),
            }
        }
        let (data, len) = (entries.as_mut_ptr().cast(), entries.len() as u64);
        let cell = Cell { data, len, slots: len | LINEAR, data_deleter: None };
        Ok(Self::from_object(Ref::new(Map { cell, entries }).into_object()))
    }
}

impl ValueRef<'_> {
    /// A map's keys and values, in insertion order.
    ///
    /// # Errors
    /// If the value is not a map.
    pub fn entries(&self) -> Result<Vec<(&Value, &Value)>> {
        // SAFETY: both layouts start with this cell.
        let cell = unsafe { self.cell::<Cell>(ty::MAP) }.ok_or_else(|| self.mismatch("a map"))?;
        let len = cell.len as usize;
        if len == 0 {
            return Ok(Vec::new());
        }
        if cell.slots & LINEAR != 0 {
            // SAFETY: a linear map holds `len` entries in a row.
            let entries = unsafe { slice::from_raw_parts(cell.data.cast::<Entry>(), len) };
            return Ok(entries.iter().map(|[key, value]| (key, value)).collect());
        }
        // SAFETY: a map that is not linear is hashed.
        let mut next = unsafe { self.cell::<HashedCell>(ty::MAP) }.map_or(0, |cell| cell.first);
        let follow = |_| {
            let (block, slot) = (next as usize / SLOTS_PER_BLOCK, next as usize % SLOTS_PER_BLOCK);
            // SAFETY: the list that starts at `first` links the `len` occupied slots.
            let slot = unsafe { &(*cell.data.cast::<HashedBlock>().add(block)).slots[slot] };
            next = slot.next;
            (&slot.entry[0], &slot.entry[1])
        };
        Ok((0..len).map(follow).collect())
    }

    pub(crate) fn lookup(&self, key: &ValueRef<'_>) -> Result<Option<&Value>> {
        let wanted = Key::of(key);
        let found = self.entries()?.into_iter().find(|(key, _)| Key::of(key.view()) == wanted);
        Ok(found.map(|(_, value)| value))
    }
}
