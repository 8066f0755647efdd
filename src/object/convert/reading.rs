//! Reading text, containers and other values as Rust types.

use std::collections::BTreeMap;
use std::ffi::c_void;

use super::numbers::narrow;
use super::{owned_parameters, sealed};
use crate::base::{Context, Result, ensure, error};
use crate::object::{Shape, Value, ValueRef, type_index as ty};

owned_parameters!(*mut c_void, String, Value, Shape);

impl sealed::FromValue<'_> for *mut c_void {
    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        match value.raw.type_index {
            ty::NONE => Ok(std::ptr::null_mut()),
            ty::POINTER => Ok(value.raw.pointer()),
            _ => Err(value.mismatch("a pointer")),
        }
    }
}

impl<'a> sealed::FromValue<'a> for &'a str {
    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        let text = value.text_bytes().ok_or_else(|| value.mismatch("str"))?;
        str::from_utf8(text).map_err(|cause| error!(VALUE, "expected UTF-8 text: {cause}"))
    }
}

impl sealed::FromValue<'_> for String {
    const IS_OWNED: bool = true;

    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        value.get::<&str>().map(Self::from)
    }
}

impl<'a> sealed::FromValue<'a> for &'a [u8] {
    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        value.bytes().or_else(|| value.text_bytes()).ok_or_else(|| value.mismatch("bytes"))
    }
}

impl<'a> sealed::FromValue<'a> for &'a [Value] {
    #[inline]
    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        value.items().ok_or_else(|| value.mismatch("a tuple"))
    }
}

impl<'a> sealed::FromValue<'a> for ValueRef<'a> {
    #[inline]
    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        Ok(*value)
    }
}

impl sealed::FromValue<'_> for Value {
    const IS_OWNED: bool = true;

    #[inline]
    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        value.keep()
    }
}

impl sealed::FromValue<'_> for Shape {
    const IS_OWNED: bool = true;

    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        let extents = value.signed_shape()?.into_iter().map(narrow);
        extents.collect::<Result<Vec<usize>>>().map(Self::new)
    }
}

impl<'a, T: sealed::FromValue<'a>> sealed::FromValue<'a> for Option<T> {
    const IS_OWNED: bool = T::IS_OWNED;

    #[inline]
    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        if value.is_none() { Ok(None) } else { T::from_value(value).map(Some) }
    }
}

pub(super) fn item<'a, T: sealed::FromValue<'a>>(items: &'a [Value], index: usize) -> Result<T> {
    T::from_value(items[index].view()).context(|| format!("item {index}"))
}

/// Reads a list or a dictionary through a copy, which is gone when this returns.
#[cold]
pub(super) fn read_frozen<'a, T: sealed::FromValue<'a>>(value: &ValueRef<'_>) -> Result<T> {
    let name = value.type_name();
    ensure!(
        T::IS_OWNED,
        TYPE,
        "cannot borrow from an {name}, which may change; read owned types, or its snapshot"
    );
    let frozen = value.frozen().ok_or_else(|| value.mismatch("a list or a dictionary"))??;
    // SAFETY: the reference is only used during this call, as an owned `T` keeps nothing of it.
    T::from_value(unsafe { &*std::ptr::from_ref(frozen.view()).cast::<ValueRef<'a>>() })
}

pub(crate) fn items<'a, T: sealed::FromValue<'a>>(value: &'a ValueRef<'_>) -> Result<Vec<T>> {
    let items: &[Value] = value.get()?;
    (0..items.len()).map(|index| item(items, index)).collect()
}

impl<'a, T: sealed::FromValue<'a>> sealed::FromValue<'a> for Vec<T> {
    const IS_OWNED: bool = T::IS_OWNED;

    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        if value.as_list().is_some() { read_frozen(value) } else { T::vec_from_value(value) }
    }
}

impl<'a, K: sealed::FromValue<'a> + Ord, V: sealed::FromValue<'a>> sealed::FromValue<'a>
    for BTreeMap<K, V>
{
    const IS_OWNED: bool = K::IS_OWNED && V::IS_OWNED;

    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        if value.as_dict().is_some() {
            return read_frozen(value);
        }
        value.entries()?.into_iter().map(|(key, value)| Ok((key.get()?, value.get()?))).collect()
    }
}

impl sealed::Parameter for &str {
    type Borrowed<'a> = &'a str;
}

impl sealed::Parameter for &[u8] {
    type Borrowed<'a> = &'a [u8];
}

impl sealed::Parameter for &[Value] {
    type Borrowed<'a> = &'a [Value];
}

impl sealed::Parameter for ValueRef<'_> {
    type Borrowed<'a> = ValueRef<'a>;
}

impl<T: sealed::Parameter> sealed::Parameter for Option<T> {
    type Borrowed<'a> = Option<T::Borrowed<'a>>;
}

impl<T: sealed::Parameter> sealed::Parameter for Vec<T> {
    type Borrowed<'a> = Vec<T::Borrowed<'a>>;
}

impl<K: for<'a> sealed::FromValue<'a> + Ord, V: sealed::Parameter> sealed::Parameter
    for BTreeMap<K, V>
{
    type Borrowed<'a> = BTreeMap<K, V::Borrowed<'a>>;
}
