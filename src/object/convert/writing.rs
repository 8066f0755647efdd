//! Lending text, containers and other Rust types to a call, and turning them into values.

use std::collections::BTreeMap;

use super::numbers::narrow;
use super::sealed;
use crate::base::Result;
use crate::object::{RawValue, Shape, Value, ValueRef};

/// Lends a value that had to be built.
#[inline]
pub(super) fn lend_new(value: Value, temporary: &mut Value) -> Result<RawValue> {
    *temporary = value;
    Ok(temporary.view().raw)
}

/// Implements `Argument` and `IntoValue` for a type that is copied into a new object.
macro_rules! copied {
    ($(<$($generic:ident),*> $rust:ty, |$this:ident| $build:expr;)*) => {$(
        // SAFETY: `lend_new` lends a value that it has put in `temporary`, which owns any object.
        unsafe impl<$($generic: sealed::Argument),*> sealed::Argument for $rust {
            const BUILDS: bool = true;

            fn lend(&self, temporary: &mut Value) -> Result<RawValue> {
                let $this = self;
                lend_new($build, temporary)
            }
        }
    )*};
}
pub(super) use copied;

copied! {
    <> str, |text| Value::from_text_bytes(text.as_bytes());
    <> String, |text| Value::from_text_bytes(text.as_bytes());
    <> [u8], |bytes| Value::from_bytes(bytes);
    <> Shape, |shape| Value::shape(&shape.iter().map(|extent| narrow(*extent)).collect::<Result<Vec<_>>>()?);
    <> [Value], |items| Value::array(items.iter().cloned().map(Ok))?;
    <T> Vec<T>, |items| T::copy_slice(items)?;
    <K, V> BTreeMap<K, V>, |map| Value::map(map.iter().map(|(key, value)| Ok((copy(key)?, copy(value)?))))?;
}

/// An owned value with the content of any argument.
pub(super) fn copy<T: sealed::Argument + ?Sized>(argument: &T) -> Result<Value> {
    let mut temporary = Value::NONE;
    let raw = argument.lend(&mut temporary)?;
    // SAFETY: by `Argument`'s contract `raw` is valid while the argument and the temporary are
    // unchanged, and both outlast `keep`.
    unsafe { ValueRef::from_raw(raw) }.keep()
}

// SAFETY: `lend` gives this value's own bits, and `self` owns any object that they point to.
unsafe impl sealed::Argument for Value {
    #[inline]
    fn lend(&self, _: &mut Value) -> Result<RawValue> {
        Ok(self.view().raw)
    }
}

// SAFETY: `lend` gives this value's own bits, whose target is valid for the `ValueRef`'s lifetime.
unsafe impl sealed::Argument for ValueRef<'_> {
    #[inline]
    fn lend(&self, _: &mut Value) -> Result<RawValue> {
        Ok(self.raw)
    }
}

// SAFETY: the result is `T`'s, and the `T` cannot change or go while this reference to it stays.
unsafe impl<T: sealed::Argument + ?Sized> sealed::Argument for &T {
    const BUILDS: bool = T::BUILDS;

    #[inline]
    fn lend(&self, temporary: &mut Value) -> Result<RawValue> {
        T::lend(self, temporary)
    }
}

// SAFETY: `None` lends no pointer, and `Some` lends what the `T` inside `self` does.
unsafe impl<T: sealed::Argument> sealed::Argument for Option<T> {
    const BUILDS: bool = T::BUILDS;

    #[inline]
    fn lend(&self, temporary: &mut Value) -> Result<RawValue> {
        self.as_ref().map_or(Ok(RawValue::NONE), |inner| inner.lend(temporary))
    }
}

impl<T: sealed::Argument + ?Sized> sealed::IntoValue for &T {
    fn into_value(self) -> Result<Value> {
        copy(self)
    }
}

impl sealed::IntoValue for Value {
    #[inline]
    fn into_value(self) -> Result<Value> {
        Ok(self)
    }
}

impl sealed::IntoValue for ValueRef<'_> {
    fn into_value(self) -> Result<Value> {
        self.keep()
    }
}

impl sealed::IntoValue for String {
    fn into_value(self) -> Result<Value> {
        copy(&self)
    }
}

impl sealed::IntoValue for Shape {
    fn into_value(self) -> Result<Value> {
        copy(&self)
    }
}

impl<T: sealed::IntoValue> sealed::IntoValue for Option<T> {
    #[inline]
    fn into_value(self) -> Result<Value> {
        self.map_or(Ok(Value::NONE), T::into_value)
    }
}

impl<T: sealed::IntoValue> sealed::IntoValue for Result<T> {
    #[inline]
    fn into_value(self) -> Result<Value> {
        self?.into_value()
    }
}

impl<T: sealed::IntoValue> sealed::IntoValue for Vec<T> {
    fn into_value(self) -> Result<Value> {
        T::vec_into_value(self)
    }
}

impl<K: sealed::IntoValue, V: sealed::IntoValue> sealed::IntoValue for BTreeMap<K, V> {
    fn into_value(self) -> Result<Value> {
        Value::map(
            self.into_iter().map(|(key, value)| Ok((key.into_value()?, value.into_value()?))),
        )
    }
}
