//! Registration of C++ classes.

use crate::abi::pointers::{Bytes, Out, entry, need, produce};
use crate::base::{Result, error};
use crate::function::{Function, raised};
use crate::object::reflection::{self, FieldInfo, MethodInfo, TypeMetadata};
use crate::object::types::{self, Column, TypeInfo};
use crate::object::{Value, ValueRef, type_index::BIG_INTEGER};

/// In place of a parent: only look the key up, and return this if it is unknown.
const QUERY_ONLY: i32 = -2;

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
    entry("TVMFFITypeRegisterField", || reflection::add_field(index, need(field, "a field")?))
}

pub extern "C" fn TVMFFITypeRegisterMethod(index: i32, method: Option<&MethodInfo>) -> i32 {
    entry("TVMFFITypeRegisterMethod", || reflection::add_method(index, need(method, "a method")?))
}

pub extern "C" fn TVMFFITypeRegisterMetadata(index: i32, metadata: Option<&TypeMetadata>) -> i32 {
    entry("TVMFFITypeRegisterMetadata", || {
        reflection::set_metadata(index, need(metadata, "metadata")?)
    })
}

pub extern "C" fn TVMFFITypeRegisterAttr(
    index: i32,
    name: Bytes,
    value: Option<&ValueRef<'_>>,
) -> i32 {
    entry("TVMFFITypeRegisterAttr", || {
        types::set_attribute(
            index,
            name.need("a name")?,
            reflection::keep_value(*need(value, "a value")?)?,
        )
    })
}

pub extern "C" fn TVMFFIGetTypeAttrColumn(name: Bytes) -> *const Column {
    let name = name.need("a name").and_then(|name| offer_for_big_integers(name).map(|()| name));
    name.ok().and_then(types::column).unwrap_or_default()
}

/// Without these two attributes, C++ code would take equal big integers for different keys.
fn offer_for_big_integers(name: &[u8]) -> Result<()> {
    let function = match name {
        _ if types::attribute(BIG_INTEGER, name).is_some() => return Ok(()),
        types::OWN_HASH => Function::new(|key: ValueRef<'_>| key.key_hash() as i64),
        types::OWN_EQUALITY => Function::new(|a: ValueRef<'_>, b: ValueRef<'_>| a.is_same_as(&b)),
        _ => return Ok(()),
    };
    types::set_attribute(BIG_INTEGER, name, reflection::keep_value(Value::new(function)?.as_ref())?)
}
