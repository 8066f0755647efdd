//! Rust tuples of up to twelve items, in both directions.

use super::reading::{item, read_frozen};
use super::writing::{copied, copy, lend_new};
use super::{for_each_tuple, sealed};
use crate::base::{Result, ensure};
use crate::object::{RawValue, Value, ValueRef};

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
