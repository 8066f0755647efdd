//! tvm-ffi's `List`: an array that may change. Whoever made one, it is changed in place.

use std::ops::Range;
use std::{ptr, slice};

use super::array::{Cell, release_flat};
use super::mutable::{allocate, exclusively, free};
use super::{Body, Object, Ref, Value, ValueRef, type_index as ty};
use crate::base::{Result, ensure, error, limits};

#[repr(C)]
struct ListBody(std::cell::UnsafeCell<Cell>);

// SAFETY: the cell owns values, which are `Send + Sync`.
unsafe impl Send for ListBody {}
// SAFETY: Rust code reaches the cell only inside `exclusively`.
unsafe impl Sync for ListBody {}

// SAFETY: the cell has tvm-ffi's layout for lists.
unsafe impl Body for ListBody {
    const TYPE_INDEX: i32 = ty::LIST;
}

impl Drop for ListBody {
    fn drop(&mut self) {
        let cell = self.0.get_mut();
        // SAFETY: nothing else refers to the list, which owns its `len` items and their memory.
        unsafe {
            release_flat((0..cell.len as usize).map(|index| cell.items.add(index).read()));
            cell.items_deleter.inspect(|delete| delete(cell.items.cast()));
        }
    }
}

/// A borrowed list.
#[derive(Clone, Copy)]
pub(crate) struct List<'a>(&'a Object);

impl Value {
    pub(crate) fn list(items: Vec<Value>) -> Result<Self> {
        let cell = Cell { items: allocate(0)?, len: 0, capacity: 0, items_deleter: Some(free) };
        let object = Ref::new(ListBody(cell.into())).into_object();
        List(&object).splice(|_| Ok(0..0), items)?;
        Ok(Self::from_object(object))
    }
}

impl ValueRef<'_> {
    pub(crate) fn as_list(&self) -> Option<List<'_>> {
        self.object().filter(|object| object.type_index() == ty::LIST).map(List)
    }
}

impl List<'_> {
    /// `look` must drop no item.
    fn with_items<T>(self, look: impl FnOnce(&mut [Value]) -> T) -> T {
        let _alone = exclusively();
        // SAFETY: a list starts with this cell and holds `len` values, which the lock makes ours.
        look(unsafe {
            let cell = &*self.0.cell::<Cell>();
            if cell.len > 0 {
                slice::from_raw_parts_mut(cell.items, cell.len as usize)
            } else {
                &mut []
            }
        })
    }

    pub(crate) fn len(self) -> usize {
        self.with_items(|items| items.len())
    }

    pub(crate) fn to_vec(self) -> Vec<Value> {
        self.with_items(|items| items.to_vec())
    }

    pub(crate) fn get(self, index: i64) -> Result<Value> {
        self.with_items(|items| Ok(items[Self::place(index, items.len())?.start].clone()))
    }

    pub(crate) fn reverse(self) {
        self.with_items(<[Value]>::reverse);
    }

    /// The range of the one item at `index`.
    pub(crate) fn place(index: i64, len: usize) -> Result<Range<usize>> {
        let found = usize::try_from(index).ok().filter(|index| *index < len);
        let index =
            found.ok_or_else(|| error!(INDEX, "expected an index below {len}, got {index}"))?;
        Ok(index..index + 1)
    }

    /// Puts `new` in place of the range that `choose` picks from the length, and gives what was there.
    pub(crate) fn splice(
        self,
        choose: impl FnOnce(usize) -> Result<Range<usize>>,
        mut new: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let _alone = exclusively();
        // SAFETY: a list starts with this cell, which the lock makes ours.
        let cell = unsafe { &mut *self.0.cell::<Cell>() };
        let (len, limit) = (cell.len as usize, limits::TUPLE_ITEMS);
        let old = choose(len)?;
        ensure!(
            old.start <= old.end && old.end <= len,
            INDEX,
            "expected a range within 0..{len}, got {old:?}"
        );
        let new_len = len - old.len() + new.len();
        ensure!(new_len <= limit, VALUE, "expected at most {limit} items in a list");
        if new_len > cell.capacity as usize {
            let capacity = new_len.max(2 * len);
            let larger = allocate::<Value>(capacity)?;
            // SAFETY: the `len` items move to memory that has room for more, before theirs is freed
            // by the function that the cell names for it.
            unsafe {
                ptr::copy_nonoverlapping(cell.items, larger, len);
                cell.items_deleter.inspect(|delete| delete(cell.items.cast()));
            }
            (cell.items, cell.capacity) = (larger, capacity as i64);
            cell.items_deleter = Some(free);
        }
        // SAFETY: `old` lies within the items, and there is room for `new_len`. Each value is moved
        // once: the old ones out, the tail along, and the new ones in from a vector that forgets them.
        unsafe {
            let removed = old.clone().map(|index| cell.items.add(index).read()).collect();
            let start = cell.items.add(old.start);
            ptr::copy(cell.items.add(old.end), start.add(new.len()), len - old.end);
            ptr::copy_nonoverlapping(new.as_ptr(), start, new.len());
            new.set_len(0);
            cell.len = new_len as i64;
            Ok(removed)
        }
    }
}
