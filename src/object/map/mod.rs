//! Maps. tvm-ffi's C++ headers work on them in place, so both of their layouts are binding.

mod dict;
mod hashed;

use std::ffi::c_void;
use std::mem::ManuallyDrop;

pub(crate) use self::dict::Dict;
use super::array::release_flat;
use super::{Body, Ref, Value, ValueRef, type_index as ty, types};
use crate::base::{FastMap, Result, ensure, error};

/// Set in `slots` when the entries are a plain array, searched in order.
const LINEAR: u64 = 1 << 63;
/// C++ code cannot add to a linear map that is larger than this.
const LARGEST_LINEAR: usize = 4;

type Pair = [Value; 2];

/// The last three fields only exist in a hashed map.
#[repr(C)]
struct Cell {
    data: *mut c_void,
    len: u64,
    slots: u64,
    data_deleter: Option<unsafe extern "C" fn(*mut c_void)>,
    shift: u32,
    first: u64,
    last: u64,
}

/// Where each entry is, in insertion order.
///
/// # Safety
/// `cell` belongs to a live map.
unsafe fn places(cell: *const Cell) -> Vec<*mut Pair> {
    // SAFETY: it has this function's contract.
    unsafe { first_places(cell, usize::MAX) }
}

/// # Safety
/// `cell` belongs to a live map.
unsafe fn first_places(cell: *const Cell, most: usize) -> Vec<*mut Pair> {
    // SAFETY: a linear map holds `len` entries in a row, and any other is hashed.
    unsafe {
        let (data, len) = ((*cell).data, most.min((*cell).len as usize));
        match (*cell).slots & LINEAR {
            0 => hashed::places(data.cast(), (*cell).first, len),
            _ => (0..len).map(|index| data.cast::<Pair>().add(index)).collect(),
        }
    }
}

/// # Safety
/// `cell` belongs to a map that stays as it is for `'a`.
unsafe fn find<'a>(cell: *const Cell, key: &ValueRef<'_>) -> Option<&'a Pair> {
    let wanted = Key::of(key);
    let is_wanted = |entry: &&Pair| Key::of(entry[0].view()) == wanted;
    // SAFETY: `slots` says which layout `data` has.
    unsafe {
        let (data, len, slots) = ((*cell).data, (*cell).len as usize, (*cell).slots);
        match slots & LINEAR {
            _ if len == 0 => None,
            0 if has_known_hash(key) => hashed::find(data.cast(), slots as usize, &wanted),
            0 => places(cell).into_iter().map(|entry| &*entry).find(is_wanted),
            _ => std::slice::from_raw_parts(data.cast::<Pair>(), len).iter().find(is_wanted),
        }
    }
}

/// C++ code with the only reference may add and erase entries, so the cell says which are live.
#[repr(C)]
struct Map {
    cell: Cell,
    _linear: Vec<ManuallyDrop<Pair>>,
    _hashed: Vec<hashed::Block>,
}

// SAFETY: the cell points into one of the vectors, whose values are `Send + Sync`.
unsafe impl Send for Map {}
// SAFETY: shared use only reads the entries; C++ code changes them only through a sole reference.
unsafe impl Sync for Map {}

// SAFETY: the cell has tvm-ffi's layout for maps.
unsafe impl Body for Map {
    const TYPE_INDEX: i32 = ty::MAP;
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: the cell lists each live entry once. The map owns them, and its vectors never
        // drop entries, so each may be moved out here.
        unsafe { release_flat(places(&self.cell).into_iter().flat_map(|entry| entry.read())) }
    }
}

/// C++ code that outgrows a hashed map insists on a function that frees its blocks.
extern "C" fn leave_to_its_vector(_blocks: *mut c_void) {}

/// What decides whether two keys are the same: a string's or a big integer's content, or else the value's bits.
#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    Content(i32, &'a [u8]),
    Bits(i32, u64),
}

impl<'a> Key<'a> {
    fn of(value: &'a ValueRef<'_>) -> Self {
        let text = value.text_bytes().map(|text| Self::Content(ty::STRING, text));
        let content = text.or_else(|| value.bytes().map(|bytes| Self::Content(ty::BYTES, bytes)));
        let big = || value.words().filter(|_| value.raw.type_index == ty::BIG_INTEGER);
        let content = content.or_else(|| big().map(|words| Self::Content(ty::BIG_INTEGER, words)));
        content.unwrap_or(Self::Bits(value.raw.type_index, value.raw.payload))
    }
}

/// A C++ class may have a hash function of its own, which only a linear search can do without.
/// We cannot call it, as its signature differs between versions of tvm-ffi.
fn has_known_hash(key: &ValueRef<'_>) -> bool {
    let index = key.raw.type_index;
    index < ty::FIRST_REGISTERED || !types::has_own_hash(index)
}

fn check_key(key: &ValueRef<'_>) -> Result<()> {
    ensure!(
        has_known_hash(key),
        UNSUPPORTED,
        "expected a key whose class has no hash function of its own, got {}",
        key.type_name()
    );
    Ok(())
}

fn plan<'a>(keys: impl Iterator<Item = &'a ValueRef<'a>> + Clone) -> Result<hashed::Plan> {
    keys.clone().try_for_each(check_key)?;
    hashed::Plan::new(keys.map(Key::of))
        .ok_or_else(|| error!(VALUE, "too many of the keys have one hash"))
}

impl Value {
    /// A map in the given order. Of entries with equal keys, the last one's value stays.
    pub(crate) fn map(pairs: impl IntoIterator<Item = Result<(Value, Value)>>) -> Result<Self> {
        let pairs = pairs.into_iter().collect::<Result<Vec<_>>>()?;
        let (mut positions, mut entries) = (FastMap::default(), Vec::<Pair>::new());
        for (key, value) in &pairs {
            let position = *positions.entry(Key::of(key.view())).or_insert(entries.len());
            match entries.get_mut(position) {
                Some(entry) => entry[1] = value.clone(),
                None => entries.push([key.clone(), value.clone()]),
            }
        }
        let len = entries.len() as u64;

        let keys = entries.iter().map(|[key, _]| key.view());
        let map = match (entries.len() > LARGEST_LINEAR).then(|| plan(keys)).transpose()? {
            Some(plan) => {
                let (mut blocks, [first, last]) = plan.fill(entries);
                let slots = plan.slot_count() as u64;
                let cell = Cell {
                    data: blocks.as_mut_ptr().cast(),
                    len,
                    slots,
                    data_deleter: Some(leave_to_its_vector),
                    shift: 64 - slots.ilog2(),
                    first,
                    last,
                };
                Map { cell, _linear: Vec::new(), _hashed: blocks }
            }
            None => {
                let mut linear: Vec<_> = entries.into_iter().map(ManuallyDrop::new).collect();
                let cell = Cell {
                    data: linear.as_mut_ptr().cast(),
                    len,
                    slots: len | LINEAR,
                    data_deleter: None,
                    shift: 0,
                    first: 0,
                    last: 0,
                };
                Map { cell, _linear: linear, _hashed: Vec::new() }
            }
        };
        Ok(Self::from_object(Ref::new(map).into_object()))
    }
}

impl ValueRef<'_> {
    /// A map's keys and values, in insertion order.
    ///
    /// # Errors
    /// If the value is not a map.
    pub fn entries(&self) -> Result<Vec<(&Value, &Value)>> {
        // SAFETY: the object is a map, and this borrow keeps it alive.
        Ok(unsafe {
            places(self.map_cell()?).into_iter().map(|entry| (&(*entry)[0], &(*entry)[1])).collect()
        })
    }

    fn map_cell(&self) -> Result<*const Cell> {
        let object = self.object().filter(|object| object.type_index() == ty::MAP);
        Ok(object.ok_or_else(|| self.mismatch("a map"))?.cell())
    }

    pub(crate) fn map_len(&self) -> Result<usize> {
        // SAFETY: both layouts have a length, and this borrow keeps the map alive.
        Ok(unsafe { (*self.map_cell()?).len } as usize)
    }

    pub(crate) fn lookup(&self, key: &ValueRef<'_>) -> Result<Option<&Value>> {
        // SAFETY: the object is a map, which does not change while this borrow shares it.
        Ok(unsafe { find(self.map_cell()?, key) }.map(|[_, value]| value))
    }

    /// What C++ code mixes with the type's index to place this key.
    pub(crate) fn key_hash(&self) -> u64 {
        hashed::digest(&Key::of(self))
    }

    /// Whether the two would be one key of a map.
    pub(crate) fn is_same_as(&self, other: &ValueRef<'_>) -> bool {
        Key::of(self) == Key::of(other)
    }
}
