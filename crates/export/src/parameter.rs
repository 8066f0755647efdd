//! Reading arguments.

use std::any::type_name;
use std::ops::Range;

use packrt::{DataType, Device, DeviceKind, Error, ErrorKind, Result};

use crate::host::{Any, Owned, tag};
use crate::tensor::{TensorMut, TensorRef};

/// A type that an exported function can take. This trait is sealed.
///
/// These are [`TensorRef`], [`TensorMut`], the integers, `bool`, `f32`, `f64`, `&str`, `String`,
/// `&[u8]`, [`DataType`], [`Device`] and [`Function`](crate::Function). Any may be in an `Option`,
/// and any but `TensorMut` in a `Vec`, which takes a tuple, a Python list or a shape.
pub trait Parameter<'a>: sealed::Parameter<'a> {}
impl<'a, T: sealed::Parameter<'a>> Parameter<'a> for T {}

pub(crate) mod sealed {
    use super::{Any, Owned, Range, Result, tag};

    /// A type's description in tvm-ffi's JSON.
    pub trait Schema {
        fn schema() -> String;
    }

    pub trait Parameter<'a>: Schema + Sized {
        const WRITES: bool = false;

        /// # Safety
        /// No slice is made of a result that `WRITES` until it is known to touch no other argument.
        unsafe fn read(value: &'a Any) -> Result<Self>;

        fn from_extent(extent: i64) -> Result<Self> {
            Err(Owned::plain(tag::INT, extent as u64)
                .as_any()
                .mismatch(std::any::type_name::<Self>()))
        }

        /// The memory that it may write through a slice.
        #[inline]
        fn written(&self) -> Range<usize> {
            0..0
        }

        /// Whether a slice of it may cover any of `bytes`.
        #[inline]
        fn touches(&self, _bytes: &Range<usize>) -> bool {
            false
        }
    }
}

pub(crate) fn schema(name: &str, parts: &[String]) -> String {
    match parts {
        [] => format!(r#"{{"type":"{name}"}}"#),
        _ => format!(r#"{{"type":"{name}","args":[{}]}}"#, parts.join(",")),
    }
}

macro_rules! schemas {
    ($($name:literal: $($rust:ty),+;)*) => {$($(
        impl $crate::parameter::sealed::Schema for $rust {
            fn schema() -> String {
                $crate::parameter::schema($name, &[])
            }
        }
    )+)*};
}
pub(crate) use schemas;

schemas! {
    "None": ();
    "int": i8, i16, i32, i64, isize, u8, u16, u32, u64, usize;
    "bool": bool;
    "float": f32, f64;
    "ffi.String": &str, String;
    "ffi.Bytes": &[u8];
    "DataType": DataType;
    "Device": Device;
    "DLTensor*": TensorRef<'_>, TensorMut<'_>;
}

impl<T: sealed::Schema> sealed::Schema for Option<T> {
    fn schema() -> String {
        schema("Optional", &[T::schema()])
    }
}

impl<T: sealed::Schema> sealed::Schema for Vec<T> {
    fn schema() -> String {
        schema("ffi.Array", &[T::schema()])
    }
}

#[inline]
fn integer(value: &Any, expected: &str) -> Result<i64> {
    match value.tag {
        tag::INT | tag::BOOL => Ok(value.payload as i64),
        _ => Err(value.mismatch(expected)),
    }
}

#[cold]
pub(crate) fn out_of_range<T>(number: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::VALUE,
        format!("expected an integer that fits in {}, got {number}", type_name::<T>()),
    )
}

macro_rules! integers {
    ($($rust:ty),*) => {$(
        impl sealed::Parameter<'_> for $rust {
            #[inline]
            unsafe fn read(value: &Any) -> Result<Self> {
                Self::from_extent(integer(value, "int")?)
            }

            #[inline]
            fn from_extent(number: i64) -> Result<Self> {
                number.try_into().map_err(|_| out_of_range::<Self>(number))
            }
        }
    )*};
}

integers!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);

#[inline]
fn float(value: &Any) -> Result<f64> {
    match value.tag {
        tag::FLOAT => Ok(f64::from_bits(value.payload)),
        _ => Ok(integer(value, "float")? as f64),
    }
}

fn text(value: &Any) -> Result<&str> {
    let is_text = matches!(value.tag, tag::C_STRING | tag::SMALL_STRING | tag::STRING);
    let bytes = value.bytes().filter(|_| is_text).ok_or_else(|| value.mismatch("str"))?;
    str::from_utf8(bytes)
        .map_err(|cause| Error::new(ErrorKind::VALUE, format!("expected UTF-8 text: {cause}")))
}

macro_rules! simple {
    ($a:lifetime, $value:ident; $($rust:ty => $read:expr,)*) => {$(
        impl<$a> sealed::Parameter<$a> for $rust {
            #[inline]
            unsafe fn read($value: &$a Any) -> Result<Self> {
                $read
            }
        }
    )*};
}

simple! {
    'a, value;
    () => if value.tag == tag::NONE { Ok(()) } else { Err(value.mismatch("None")) },
    bool => integer(value, "bool").map(|number| number != 0),
    f64 => float(value),
    f32 => float(value).map(|number| number as f32),
    &'a str => text(value),
    String => text(value).map(String::from),
    &'a [u8] => value.bytes().ok_or_else(|| value.mismatch("bytes")),
    DataType => match (value.tag, value.payload) {
        (tag::DATA_TYPE, bits) => DataType::new(bits as u8, (bits >> 8) as u8, (bits >> 16) as u16),
        _ => text(value).map_err(|_| value.mismatch("a data type"))?.parse(),
    },
    Device => match (value.tag, value.payload) {
        (tag::DEVICE, bits) => Ok(Device::new(DeviceKind::from_code(bits as i32), (bits >> 32) as u32)),
        _ => Err(value.mismatch("a device")),
    },
}

impl<'a> sealed::Parameter<'a> for TensorRef<'a> {
    #[inline]
    unsafe fn read(value: &'a Any) -> Result<Self> {
        let raw = match value.tag {
            tag::TENSOR => value.fields(),
            tag::TENSOR_POINTER if value.payload != 0 => value.pointer(),
            _ => return Err(value.mismatch("a tensor")),
        };
        // SAFETY: the host lends the tensor for the call, and the caller rules out a writer among
        // the other arguments.
        Ok(unsafe { Self::new(&*raw) })
    }

    #[inline]
    fn touches(&self, bytes: &Range<usize>) -> bool {
        let own = self.sliceable_bytes();
        own.start.max(bytes.start) < own.end.min(bytes.end)
    }
}

impl<'a> sealed::Parameter<'a> for TensorMut<'a> {
    const WRITES: bool = true;

    #[inline]
    unsafe fn read(value: &'a Any) -> Result<Self> {
        // SAFETY: the caller checks that no other argument touches it.
        unsafe { TensorRef::read(value).map(|tensor| Self::new(tensor)) }
    }

    #[inline]
    fn written(&self) -> Range<usize> {
        self.view().sliceable_bytes()
    }

    #[inline]
    fn touches(&self, bytes: &Range<usize>) -> bool {
        self.view().touches(bytes)
    }
}

impl<'a, T: sealed::Parameter<'a>> sealed::Parameter<'a> for Option<T> {
    const WRITES: bool = T::WRITES;

    #[inline]
    unsafe fn read(value: &'a Any) -> Result<Self> {
        // SAFETY: `written` and `touches` pass on what is inside, so the caller's check covers it.
        if value.tag == tag::NONE { Ok(None) } else { unsafe { T::read(value) }.map(Some) }
    }

    #[inline]
    fn written(&self) -> Range<usize> {
        self.as_ref().map_or(0..0, T::written)
    }

    #[inline]
    fn touches(&self, bytes: &Range<usize>) -> bool {
        self.as_ref().is_some_and(|inner| inner.touches(bytes))
    }
}

impl<'a, T: sealed::Parameter<'a>> sealed::Parameter<'a> for Vec<T> {
    unsafe fn read(value: &'a Any) -> Result<Self> {
        const { assert!(!T::WRITES, "a Vec cannot hold tensors to write") };
        if let Some(extents) = value.extents() {
            return extents.iter().map(|extent| T::from_extent(*extent)).collect();
        }
        let items = value.items().ok_or_else(|| value.mismatch("a tuple"))?.iter().enumerate();
        items
            .map(|(at, item)| {
                // SAFETY: no item writes, as was asserted.
                unsafe { T::read(item) }.map_err(|cause| cause.context(format_args!("item {at}")))
            })
            .collect()
    }

    fn touches(&self, bytes: &Range<usize>) -> bool {
        self.iter().any(|item| item.touches(bytes))
    }
}
