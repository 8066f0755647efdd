//! Conversions between Rust types and values. Higher layers add those for their own types.

use std::collections::BTreeMap;
use std::ffi::c_void;

use super::{RawValue, Shape, Value, ValueRef, type_index as ty};
use crate::base::{Context, DataType, Device, Result, ensure, error};

/// A type that can be read from a value which lives for `'a`. This trait is sealed.
///
/// [`ValueKind`](crate::ValueKind) lists the types. Each can also be wrapped in an `Option`, and
/// [`Value`] and [`ValueRef`] accept anything.
pub trait FromValue<'a>: sealed::FromValue<'a> {}
impl<'a, T: sealed::FromValue<'a>> FromValue<'a> for T {}

/// A type that can become an owned [`Value`]. This trait is sealed.
///
/// Besides the types of [`FromValue`], this crate's [`Result`] of one is accepted, and its error
/// is passed on.
pub trait IntoValue: sealed::IntoValue {}
impl<T: sealed::IntoValue> IntoValue for T {}

/// A type that can be lent to a call: one of [`FromValue`]'s, or a reference to one. Sealed.
pub trait Argument: sealed::Argument {}
impl<T: sealed::Argument + ?Sized> Argument for T {}

/// A type that a closure can take from a packed call: one of [`FromValue`]'s. Sealed.
pub trait Parameter: sealed::Parameter {}
impl<T: sealed::Parameter> Parameter for T {}

pub(crate) mod sealed {
    use super::{RawValue, Result, Value, ValueRef};

    pub trait FromValue<'a>: Sized {
        /// Promises that a result borrows nothing from the value. `read_frozen` relies on this.
        const IS_OWNED: bool = false;

        fn from_value(value: &'a ValueRef<'_>) -> Result<Self>;

        fn vec_from_value(value: &'a ValueRef<'_>) -> Result<Vec<Self>> {
            super::items(value)
        }
    }

    pub trait IntoValue: Sized {
        fn into_value(self) -> Result<Value>;

        fn vec_into_value(items: Vec<Self>) -> Result<Value> {
            Value::array(items.into_iter().map(Self::into_value))
        }
    }

    /// # Safety
    /// The result of `lend` is valid while `self` and `temporary` stay as they are.
    pub unsafe trait Argument {
        /// Whether `lend` may use its temporary.
        const BUILDS: bool = false;

        fn lend(&self, temporary: &mut Value) -> Result<RawValue>;

        fn copy_slice(items: &[Self]) -> Result<Value>
        where
            Self: Sized,
        {
            Value::array(items.iter().map(super::copy))
        }
    }

    pub trait Parameter {
        /// This type with its lifetime, if any, set to `'a`.
        type Borrowed<'a>: FromValue<'a>;
    }
}

/// Lends a value that had to be built.
#[inline]
fn lend_new(value: Value, temporary: &mut Value) -> Result<RawValue> {
    *temporary = value;
    Ok(temporary.view().raw)
}

/// Implements `Parameter` for types that borrow nothing.
macro_rules! owned_parameters {
    ($($rust:ty),*) => {$(
        impl $crate::object::convert::sealed::Parameter for $rust {
            type Borrowed<'a> = Self;
        }
    )*};
}
pub(crate) use owned_parameters;

/// Implements the outgoing conversions for a type with `fn object(&self)` and `fn into_object(self)`.
macro_rules! object_conversions {
    ($rust:ty) => {
        $crate::object::convert::owned_parameters!($rust);

        impl $crate::object::convert::sealed::IntoValue for $rust {
            #[inline]
            fn into_value(self) -> $crate::Result<$crate::Value> {
                Ok(self.into())
            }
        }

        impl From<$rust> for $crate::Value {
            #[inline]
            fn from(value: $rust) -> Self {
                Self::from_object(value.into_object())
            }
        }

        impl<'a> From<&'a $rust> for $crate::ValueRef<'a> {
            #[inline]
            fn from(value: &'a $rust) -> Self {
                Self::of_object(value.object())
            }
        }

        // SAFETY: `lend` gives the address of the object to which `self` holds a reference.
        unsafe impl $crate::object::convert::sealed::Argument for $rust {
            #[inline]
            fn lend(&self, _: &mut $crate::Value) -> $crate::Result<$crate::object::RawValue> {
                Ok($crate::object::RawValue::object(self.object()))
            }
        }
    };
}
pub(crate) use object_conversions;

/// Implements every conversion for a type that travels inside the value.
macro_rules! plain {
    ($rust:ty, |$this:ident| $encode:expr, |$value:ident| $decode:expr) => {
        owned_parameters!($rust);

        // SAFETY: the encoding lies wholly in the payload, so there is nothing to keep valid.
        unsafe impl sealed::Argument for $rust {
            #[inline]
            fn lend(&self, _: &mut Value) -> Result<RawValue> {
                let $this = *self;
                Ok($encode)
            }
        }

        impl sealed::IntoValue for $rust {
            #[inline]
            fn into_value(self) -> Result<Value> {
                let $this = self;
                let raw = $encode;
                // SAFETY: the encoding is plain data, with no reference for the value to own.
                Ok(unsafe { Value::from_raw(raw) })
            }
        }

        impl sealed::FromValue<'_> for $rust {
            const IS_OWNED: bool = true;

            #[inline]
            fn from_value($value: &ValueRef<'_>) -> Result<Self> {
                $decode
            }
        }
    };
}

#[inline]
fn integer(value: &ValueRef<'_>, expected: &str) -> Result<i64> {
    match value.raw.type_index {
        ty::INT | ty::BOOL => Ok(value.raw.payload as i64),
        _ => Err(value.mismatch(expected)),
    }
}

#[inline]
fn narrow<A: Copy + std::fmt::Display, B: TryFrom<A>>(number: A) -> Result<B> {
    B::try_from(number).map_err(|_| {
        error!(
            VALUE,
            "expected an integer that fits in {}, got {number}",
            std::any::type_name::<B>()
        )
    })
}

#[inline]
fn float(value: &ValueRef<'_>) -> Result<f64> {
    match value.raw.type_index {
        ty::FLOAT => Ok(f64::from_bits(value.raw.payload)),
        _ => Ok(integer(value, "float")? as f64),
    }
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        plain!($rust,
            |number| RawValue::new(ty::INT, narrow::<_, i64>(number)? as u64),
            |value| narrow(integer(value, "int")?));
    )*};
}

integers!(i8, i16, i32, i64, isize, u16, u32, u64, usize);

// A byte is an integer, but a vector of them is a byte string and not a tuple.
owned_parameters!(u8);

// SAFETY: a byte is lent as an integer, which lies wholly in the payload.
unsafe impl sealed::Argument for u8 {
    #[inline]
    fn lend(&self, temporary: &mut Value) -> Result<RawValue> {
        i64::from(*self).lend(temporary)
    }

    fn copy_slice(bytes: &[Self]) -> Result<Value> {
        Ok(Value::from_bytes(bytes))
    }
}

impl sealed::IntoValue for u8 {
    #[inline]
    fn into_value(self) -> Result<Value> {
        Ok(Value::int(self.into()))
    }

    fn vec_into_value(bytes: Vec<Self>) -> Result<Value> {
        Ok(Value::from_bytes(&bytes))
    }
}

impl sealed::FromValue<'_> for u8 {
    const IS_OWNED: bool = true;

    #[inline]
    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        narrow(integer(value, "int")?)
    }

    fn vec_from_value(value: &ValueRef<'_>) -> Result<Vec<Self>> {
        if value.items().is_some() { items(value) } else { value.get().map(<[u8]>::to_vec) }
    }
}
plain!(bool, |flag| RawValue::new(ty::BOOL, flag.into()), |value| Ok(integer(value, "bool")? != 0));
plain!(f64, |number| RawValue::new(ty::FLOAT, number.to_bits()), |value| float(value));
plain!(f32, |number| RawValue::new(ty::FLOAT, f64::from(number).to_bits()), |value| Ok(
    float(value)? as f32
));
plain!((), |_unit| RawValue::NONE, |value| match value.is_none() {
    true => Ok(()),
    false => Err(value.mismatch("None")),
});
plain!(Device, |device| RawValue::device(device), |value| match value.raw.type_index {
    ty::DEVICE => Ok(value.raw.as_device()),
    _ => Err(value.mismatch("a device")),
});
plain!(DataType, |dtype| RawValue::dtype(dtype), |value| match value.raw.type_index {
    ty::DATA_TYPE => value.raw.as_dtype().checked(),
    _ => named_dtype(value),
});

#[inline(never)]
fn named_dtype(value: &ValueRef<'_>) -> Result<DataType> {
    value.get::<&str>().map_err(|_| value.mismatch("a data type"))?.parse()
}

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

fn item<'a, T: sealed::FromValue<'a>>(items: &'a [Value], index: usize) -> Result<T> {
    T::from_value(items[index].view()).context(|| format!("item {index}"))
}

/// Reads a list or a dictionary through a copy, which is gone when this returns.
#[cold]
fn read_frozen<'a, T: sealed::FromValue<'a>>(value: &ValueRef<'_>) -> Result<T> {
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
fn copy<T: sealed::Argument + ?Sized>(argument: &T) -> Result<Value> {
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

/// Calls `$each!` with the type names and indices of every tuple from one to twelve long.
macro_rules! for_each_tuple {
    ($each:ident) => {
        $crate::object::convert::for_each_tuple!(
            $each [] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11
        );
    };
    ($each:ident [$($done:tt)*]) => {};
    ($each:ident [$($done:tt)*] $name:ident $index:tt $($rest:tt)*) => {
        $each!($($done)* $name $index);
        $crate::object::convert::for_each_tuple!($each [$($done)* $name $index] $($rest)*);
    };
}
pub(crate) use for_each_tuple;

macro_rules! tuple {
    ($($name:ident $index:tt)+) => {
        impl<'a, $($name: sealed::FromValue<'a>),+> sealed::FromValue<'a> for ($($name,)+) {
            const IS_OWNED: bool = $($name::IS_OWNED)&&+;

            fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
                if value.as_list().is_some() {
                    return read_frozen(value);
                }
                let (items, expected) = (value.get::<&[Value]>()?, [$($index),+].len());
                let found = items.len();
                ensure!(found == expected, TYPE, "expected a tuple of {expected}, got one of {found}");
                Ok(($(item::<$name>(items, $index)?,)+))
            }
        }

        impl<$($name: sealed::IntoValue),+> sealed::IntoValue for ($($name,)+) {
            fn into_value(self) -> Result<Value> {
                Value::array([$(self.$index.into_value()),+])
            }
        }

        impl<$($name: sealed::Parameter),+> sealed::Parameter for ($($name,)+) {
            type Borrowed<'a> = ($($name::Borrowed<'a>,)+);
        }

        copied!(<$($name),+> ($($name,)+), |items| Value::array([$(copy(&items.$index)),+])?;);
    };
}

for_each_tuple!(tuple);
