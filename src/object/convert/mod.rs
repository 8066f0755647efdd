//! Conversions between Rust types and values. Higher layers add those for their own types.

mod numbers;
mod reading;
mod tuples;
mod writing;

pub(crate) use reading::items;

use super::{RawValue, Value, ValueRef};
use crate::base::Result;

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
    /// The result of `lend` is valid while `self` stays as it is, and what it put in `temporary` lives.
    pub unsafe trait Argument {
        /// Whether `lend` may use its temporary.
        const BUILDS: bool = false;

        fn lend(&self, temporary: &mut Value) -> Result<RawValue>;

        fn copy_slice(items: &[Self]) -> Result<Value>
        where
            Self: Sized,
        {
            Value::array(items.iter().map(super::writing::copy))
        }
    }

    pub trait Parameter {
        /// This type with its lifetime, if any, set to `'a`.
        type Borrowed<'a>: FromValue<'a>;
    }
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
