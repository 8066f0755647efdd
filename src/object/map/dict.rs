//! tvm-ffi's `Dict`: a map that may change. Whoever made one, it is changed in place.
//!
//! A small C++ one keeps its entries where a hashed one has the cell's last three fields. So those
//! are only touched once it is hashed, and it never becomes linear again.

use std::cell::UnsafeCell;
use std::{mem, ptr};

use super::hashed::{Block, Editor};
use super::{Cell, Key, LARGEST_LINEAR, LINEAR, Pair, check_key, find, first_places, places, plan};
use crate::base::{Result, ensure, limits};
use crate::object::mutable::{allocate, exclusively, free};
use crate::object::{Body, Object, Ref, Value, ValueRef, release_flat, type_index as ty};

#[repr(C)]
struct DictBody(UnsafeCell<Cell>);

// SAFETY: the cell owns values, which are `Send + Sync`.
unsafe impl Send for DictBody {}
// SAFETY: Rust code reaches the cell only inside `exclusively`.
unsafe impl Sync for DictBody {}

// SAFETY: the cell has tvm-ffi's layout for dictionaries, with room for either form.
unsafe impl Body for DictBody {
    const TYPE_INDEX: i32 = ty::DICT;
}

impl Drop for DictBody {
    fn drop(&mut self) {
        let cell = self.0.get_mut();
        // SAFETY: nothing else refers to the dictionary, which owns each entry and their memory.
        unsafe {
            release_flat(places(cell).into_iter().flat_map(|entry| entry.read()));
            cell.data_deleter.inspect(|delete| delete(cell.data));
        }
    }
}

/// A borrowed dictionary.
#[derive(Clone, Copy)]
pub(crate) struct Dict<'a>(&'a Object);

impl Value {
    pub(crate) fn dict(pairs: impl IntoIterator<Item = Result<(Value, Value)>>) -> Result<Self> {
        let cell = Cell {
            data: allocate::<Pair>(LARGEST_LINEAR)?.cast(),
            len: 0,
            slots: LARGEST_LINEAR as u64 | LINEAR,
            data_deleter: Some(free),
            shift: 0,
            first: 0,
            last: 0,
        };
        let object = Ref::new(DictBody(cell.into())).into_object();
        for pair in pairs {
            let (key, value) = pair?;
            Dict(&object).insert(&key, &value)?;
        }
        Ok(Self::from_object(object))
    }
}

impl ValueRef<'_> {
    pub(crate) fn as_dict(&self) -> Option<Dict<'_>> {
        self.object().filter(|object| object.type_index() == ty::DICT).map(Dict)
    }
}

impl Dict<'_> {
    fn cell(self) -> *mut Cell {
        self.0.cell()
    }

    pub(crate) fn len(self) -> usize {
        let _alone = exclusively();
        // SAFETY: both forms have a length, and the lock keeps it still.
        unsafe { (*self.cell()).len as usize }
    }

    pub(crate) fn to_vec(self) -> Vec<(Value, Value)> {
        self.first(usize::MAX)
    }

    pub(crate) fn first(self, most: usize) -> Vec<(Value, Value)> {
        let _alone = exclusively();
        // SAFETY: the lock keeps the entries where `first_places` finds them.
        unsafe {
            first_places(self.cell(), most)
                .into_iter()
                .map(|entry| (*entry).clone().into())
                .collect()
        }
    }

    pub(crate) fn get(self, key: &ValueRef<'_>) -> Result<Option<Value>> {
        check_key(key)?;
        let _alone = exclusively();
        // SAFETY: the entry is cloned while the lock is held.
        Ok(unsafe { find(self.cell(), key) }.map(|[_, value]| value.clone()))
    }

    /// Gives back the value that the key had.
    pub(crate) fn insert(self, key: &Value, value: &Value) -> Result<Option<Value>> {
        check_key(key.view())?;
        let cell: *mut Cell = self.cell();
        let _alone = exclusively();
        // SAFETY: the lock makes the dictionary ours, and `slots` says which form it has. A linear
        // one has room for `slots` entries.
        unsafe {
            if let Some(entry) = find(cell, key.view()) {
                let offset = ptr::from_ref(entry).addr() - (*cell).data.addr();
                let entry = (*cell).data.byte_add(offset).cast::<Pair>();
                return Ok(Some(mem::replace(&mut (*entry)[1], value.clone())));
            }
            let (entry, len, slots) = ([key.clone(), value.clone()], (*cell).len, (*cell).slots);
            let limit = limits::TUPLE_ITEMS;
            ensure!(len < limit as u64, VALUE, "expected at most {limit} entries in a dictionary");
            if slots & LINEAR == 0 {
                if let Err(entry) = Editor::new(&mut *cell).add(entry) {
                    grow(cell, entry)?;
                }
            } else if len < slots & !LINEAR {
                (*cell).data.cast::<Pair>().add(len as usize).write(entry);
                (*cell).len += 1;
            } else {
                grow(cell, entry)?;
            }
        }
        Ok(None)
    }

    /// Gives back the entry, for the caller to drop.
    pub(crate) fn remove(self, key: &ValueRef<'_>) -> Result<Option<Pair>> {
        check_key(key)?;
        let cell: *mut Cell = self.cell();
        let (key, _alone) = (Key::of(key), exclusively());
        // SAFETY: the lock makes the dictionary ours, and `slots` says which form it has. In a linear
        // one, the later entries move up over the one that was moved out.
        Ok(unsafe {
            if (*cell).slots & LINEAR == 0 {
                return Ok(Editor::new(&mut *cell).remove(&key));
            }
            let places = places(cell);
            let position = places.iter().position(|entry| Key::of((**entry)[0].view()) == key);
            position.map(|position| {
                let (place, gone) = (places[position], places[position].read());
                ptr::copy(place.add(1), place, places.len() - position - 1);
                (*cell).len -= 1;
                gone
            })
        })
    }
}

/// Moves the entries, and then `new`, to a larger hashed table. An error leaves them as they were.
///
/// # Safety
/// `cell` belongs to a dictionary that nothing else is using, and that lacks the new key.
unsafe fn grow(cell: *mut Cell, new: Pair) -> Result<()> {
    // SAFETY: the old entries are only borrowed until nothing can fail. Each is then moved once,
    // before the function that the cell names frees their memory.
    unsafe {
        let old = places(cell);
        let plan = plan(old.iter().map(|entry| &**entry).chain([&new]).map(|[key, _]| key.view()))?;
        let (slots, data) = (plan.slot_count() as u64, allocate::<Block>(plan.block_count())?);
        let (blocks, [first, last]) =
            plan.fill(old.iter().map(|entry| entry.read()).chain([new]).collect());
        ptr::copy_nonoverlapping(blocks.as_ptr(), data, blocks.len());
        (*cell).data_deleter.inspect(|delete| delete((*cell).data));
        let (len, shift) = (old.len() as u64 + 1, 64 - slots.ilog2());
        cell.write(Cell {
            data: data.cast(),
            len,
            slots,
            data_deleter: Some(free),
            shift,
            first,
            last,
        });
    }
    Ok(())
}
