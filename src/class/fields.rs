//! Reading and writing a field through the functions that its class gave for it.

use std::ffi::c_void;

use crate::base::{Result, error, fail};
use crate::function::adapt::{self, Recipient};
use crate::function::{Function, raised};
use crate::object::reflection::{FieldInfo, Setter};
use crate::object::{Object, RawValue, Value, ValueRef};

/// Runs native code that returns 0, or else raises an error.
pub(super) fn checked(native: impl FnOnce() -> i32) -> Result<()> {
    let since = raised::Mark::now();
    match native() {
        0 => Ok(()),
        status => Err(since.take(status)),
    }
}

fn address(object: &Object, field: &FieldInfo) -> *mut c_void {
    object.as_ptr().wrapping_byte_offset(field.offset).cast()
}

/// # Safety
/// `field` belongs to the object's class, or to one of its ancestors.
pub(super) unsafe fn read(object: &Object, field: &FieldInfo) -> Result<Value> {
    let getter = field.getter.ok_or_else(|| error!(UNSUPPORTED, "the field has no getter"))?;
    let mut value = RawValue::NONE;
    // SAFETY: the getter is for what lies at that offset, and leaves a value that is ours to own.
    unsafe {
        checked(|| getter(address(object, field), &raw mut value))?;
        Value::from_result(value)
    }
}

/// The setter checks the value's type.
///
/// # Safety
/// `field` belongs to the object's class, or to one of its ancestors.
pub(super) unsafe fn write(object: &Object, field: &FieldInfo, value: ValueRef<'_>) -> Result<()> {
    let place = address(object, field);
    // The field outlives the call, so what is only lent is copied or refused.
    let value = value.keep()?;
    match field.setter() {
        Some(Setter::Code(setter)) => adapt::call(&[value.as_ref()], Recipient::Callback, |args| {
            let mut raw = args[0].raw;
            // SAFETY: the setter is for what lies at `place`, and only reads the value.
            checked(|| unsafe { setter(place, &raw mut raw) }).map(|()| Value::NONE)
        })
        .map(drop),
        Some(Setter::Function(setter)) => {
            // SAFETY: such a setter takes the address of its field.
            let place = unsafe { Value::from_pointer(place) };
            ValueRef::of_object(&setter).get::<Function>()?.run((place, value))
        }
        None => fail!(UNSUPPORTED, "the field has no setter"),
    }
}
