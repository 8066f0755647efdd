//! The types that travel inside a value.

use super::{items, owned_parameters, sealed};
use crate::base::{DataType, Device, Result, error};
use crate::object::{RawValue, Value, ValueRef, type_index as ty};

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
pub(super) fn narrow<A: Copy + std::fmt::Display, B: TryFrom<A>>(number: A) -> Result<B> {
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
