//! Registration of C++ classes. What is registered is copied, and kept for good.

use std::ffi::c_void;
use std::{mem, slice};

use crate::abi::pointers::{Bytes, Out, entry, need, produce};
use crate::base::{Result, error, forever};
use crate::function::raised;
use crate::object::types::{self, Column, TypeInfo};
use crate::object::{ByteArray, Object, RawValue, ValueRef};

const FIELD_HAS_DEFAULT: i64 = 1 << 1;
const FIELD_SETTER_IS_OBJECT: i64 = 1 << 11;
/// In place of a parent: only look the key up, and return this if it is unknown.
const QUERY_ONLY: i32 = -2;

/// Name, documentation and metadata.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Labels([ByteArray; 3]);

/// `TVMFFIFieldInfo`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FieldInfo {
    labels: Labels,
    flags: i64,
    size_alignment_offset: [i64; 3],
    getter: *mut c_void,
    setter: *mut c_void,
    default: RawValue,
    static_type_index: i32,
}

/// `TVMFFIMethodInfo`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MethodInfo {
    labels: Labels,
    flags: i64,
    function: RawValue,
}

/// `TVMFFITypeMetadata`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TypeMetadata {
    doc: ByteArray,
    creator: *mut c_void,
    size: i32,
    equality: i32,
}

const _: () = assert!(size_of::<FieldInfo>() == 120 && size_of::<MethodInfo>() == 72);

// Only C callers make the three records, so their pointers are valid.

fn content(text: &ByteArray) -> &[u8] {
    // SAFETY: `text` is a field of a record that a C caller passed, and is valid for that call.
    unsafe { text.as_slice() }
}

fn view(raw: &RawValue) -> ValueRef<'_> {
    // SAFETY: `raw` is a record's field or a value from a C caller, and is valid for that call.
    unsafe { ValueRef::from_raw(*raw) }
}

fn keep_text(text: ByteArray) -> ByteArray {
    ByteArray::new(
        &forever([content(&text), &[0]].concat().into_boxed_slice())[..content(&text).len()],
    )
}

fn keep_value(raw: &RawValue) -> Result<RawValue> {
    Ok(forever(Box::new(view(raw).keep()?)).view().raw)
}

impl MethodInfo {
    pub(super) fn name(&self) -> &[u8] {
        content(&self.labels.0[0])
    }

    pub(super) fn function(&self) -> ValueRef<'_> {
        view(&self.function)
    }
}

/// Adds `member` to a leaked list. It replaces the last one of its name that an earlier load of the
/// library registered.
///
/// # Safety
/// `list` holds `count` leaked `T`s, each of which starts with its [`Labels`], as `member` does.
/// The text of all those labels is leaked too.
unsafe fn add_member<T: Copy + 'static>(list: &mut *const (), count: &mut i32, member: T) {
    // SAFETY: a list with a positive count holds that many leaked `T`s. Every `T` starts with its
    // name, whose bytes are leaked too.
    let (earlier, name) = unsafe {
        let earlier =
            if *count > 0 { slice::from_raw_parts(list.cast::<T>(), *count as usize) } else { &[] };
        (earlier, |member: &T| (&raw const *member).cast::<ByteArray>().read().as_slice())
    };
    let mut members = earlier.to_vec();
    match members.iter_mut().find(|other| name(other) == name(&member)) {
        Some(other) => *other = member,
        None => members.push(member),
    }
    // Readers take no lock, so the earlier list stays valid.
    let members = forever(members.into_boxed_slice());
    (*list, *count) = (members.as_ptr().cast(), members.len() as i32);
}

pub extern "C" fn TVMFFITypeKeyToIndex(key: Bytes, out: Out<'_, i32>) -> i32 {
    produce("TVMFFITypeKeyToIndex", out, || {
        let key = key.need_text("a type key")?;
        types::index(key).ok_or_else(|| error!(KEY, "no type has the key `{key}`"))
    })
}

/// The new index, or -1 with the error in the slot.
pub extern "C" fn TVMFFITypeGetOrAllocIndex(
    key: Bytes,
    fixed: i32,
    _depth: i32,
    child_slots: i32,
    _can_overflow: i32,
    parent: i32,
) -> i32 {
    let mut index = -1;
    entry("TVMFFITypeGetOrAllocIndex", || {
        let (key, given) =
            (key.need_text("a type key")?, |index: i32| (index >= 0).then_some(index));
        index = match parent {
            QUERY_ONLY => types::index(key).unwrap_or(QUERY_ONLY),
            _ => types::register(key, given(fixed), given(parent), child_slots)?,
        };
        Ok(())
    });
    index
}

pub extern "C" fn TVMFFIGetTypeInfo(index: i32) -> *const TypeInfo {
    types::info(index).unwrap_or_else(|| {
        raised::raise(error!(KEY, "TVMFFIGetTypeInfo: no type has the index {index}"));
        std::ptr::null()
    })
}

pub extern "C" fn TVMFFITypeRegisterField(index: i32, field: Option<&FieldInfo>) -> i32 {
    entry("TVMFFITypeRegisterField", || {
        let mut field = *need(field, "a field")?;
        field.labels.0 = field.labels.0.map(keep_text);
        field.default = if field.flags & FIELD_HAS_DEFAULT != 0 {
            keep_value(&field.default)?
        } else {
            RawValue::NONE
        };
        if let Some(setter) = std::ptr::NonNull::new(field.setter)
            .filter(|_| field.flags & FIELD_SETTER_IS_OBJECT != 0)
        {
            // SAFETY: with this flag, the setter is a live object.
            mem::forget(Object::clone(&*unsafe { Object::borrow_raw(setter.cast()) }));
        }
        // SAFETY: only this function writes a type's fields, so they are leaked `FieldInfo`s. Those
        // start with their labels, and `keep_text` has leaked the new ones.
        types::update(index, |info| unsafe {
            add_member(&mut info.fields, &mut info.field_count, field)
        })
    })
}

pub extern "C" fn TVMFFITypeRegisterMethod(index: i32, method: Option<&MethodInfo>) -> i32 {
    entry("TVMFFITypeRegisterMethod", || {
        let mut method = *need(method, "a method")?;
        (method.labels.0, method.function) =
            (method.labels.0.map(keep_text), keep_value(&method.function)?);
        // SAFETY: only this function writes a type's methods, so they are leaked `MethodInfo`s.
        // Those start with their labels, and `keep_text` has leaked the new ones.
        types::update(index, |info| unsafe {
            add_member(&mut info.methods, &mut info.method_count, method)
        })
    })
}

pub extern "C" fn TVMFFITypeRegisterMetadata(index: i32, metadata: Option<&TypeMetadata>) -> i32 {
    entry("TVMFFITypeRegisterMetadata", || {
        let metadata = *need(metadata, "metadata")?;
        // A library that is loaded again defines its enums again, and would throw on finding them.
        types::set_attribute(index, types::ENUM_STATE, RawValue::NONE)?;
        let kept = TypeMetadata { doc: keep_text(metadata.doc), ..metadata };
        types::update(index, |info| {
            info.metadata = std::ptr::from_ref(forever(Box::new(kept))).cast()
        })
    })
}

pub extern "C" fn TVMFFITypeRegisterAttr(
    index: i32,
    name: Bytes,
    value: Option<&ValueRef<'_>>,
) -> i32 {
    entry("TVMFFITypeRegisterAttr", || {
        types::set_attribute(index, name.need("a name")?, keep_value(&need(value, "a value")?.raw)?)
    })
}

pub extern "C" fn TVMFFIGetTypeAttrColumn(name: Bytes) -> *const Column {
    name.need("a name").ok().and_then(types::column).unwrap_or_default()
}
