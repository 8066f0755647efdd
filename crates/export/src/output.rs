//! Making results.

use packrt::{DataType, Device, Error, Result};

use crate::host::{Owned, tag};
use crate::parameter::sealed::Schema;
use crate::parameter::{out_of_range, schema};

/// A type that an exported function can return. This trait is sealed.
///
/// These are `()`, [`Tensor`](crate::Tensor), the integers, `bool`, `f32`, `f64`, `&str`, `String`,
/// [`DataType`], [`Device`] and [`Function`](crate::Function). Any may be in an `Option`, a `Vec`, a
/// tuple of up to eight, or a `Result` whose error converts to an [`Error`].
pub trait Output: sealed::Output {}
impl<T: sealed::Output> Output for T {}

pub(crate) mod sealed {
    pub trait Output: super::Schema {
        fn into_owned(self) -> super::Result<super::Owned>;
    }
}

macro_rules! simple {
    ($this:ident; $($($rust:ty),+ => $make:expr;)*) => {$($(
        impl sealed::Output for $rust {
            #[inline]
            fn into_owned(self) -> Result<Owned> {
                let $this = self;
                $make
            }
        }
    )+)*};
}

#[inline]
fn integer<T: Copy + std::fmt::Display + TryInto<i64>>(number: T) -> Result<Owned> {
    Ok(Owned::plain(tag::INT, number.try_into().map_err(|_| out_of_range::<i64>(number))? as u64))
}

simple! {
    value;
    i8, i16, i32, i64, isize, u8, u16, u32, u64, usize => integer(value);
    bool => Ok(Owned::plain(tag::BOOL, value.into()));
    f32 => f64::from(value).into_owned();
    f64 => Ok(Owned::plain(tag::FLOAT, value.to_bits()));
    &str => Owned::text(value);
    String => Owned::text(&value);
    DataType => {
        let bits = u64::from(value.code()) | u64::from(value.bits()) << 8 | u64::from(value.lanes()) << 16;
        Ok(Owned::plain(tag::DATA_TYPE, bits))
    };
    Device => {
        let bits = u64::from(value.kind().code() as u32) | u64::from(value.index()) << 32;
        Ok(Owned::plain(tag::DEVICE, bits))
    };
}

impl sealed::Output for () {
    #[inline]
    fn into_owned(self) -> Result<Owned> {
        Ok(Owned::plain(tag::NONE, 0))
    }
}

impl<T: sealed::Output> sealed::Output for Option<T> {
    #[inline]
    fn into_owned(self) -> Result<Owned> {
        self.map_or_else(|| ().into_owned(), T::into_owned)
    }
}

impl<T: Schema, E> Schema for Result<T, E> {
    fn schema() -> String {
        T::schema()
    }
}

impl<T: sealed::Output, E: Into<Error>> sealed::Output for Result<T, E> {
    #[inline]
    fn into_owned(self) -> Result<Owned> {
        self.map_err(E::into)?.into_owned()
    }
}

fn array(items: &[Owned]) -> Result<Owned> {
    Owned::global("ffi.Array")?.call(items)
}

impl<T: sealed::Output> sealed::Output for Vec<T> {
    fn into_owned(self) -> Result<Owned> {
        array(&self.into_iter().map(T::into_owned).collect::<Result<Vec<_>>>()?)
    }
}

/// Calls `$each!` with the type names and indices of every tuple from one to eight long.
macro_rules! for_each_tuple {
    ($each:ident) => {
        $crate::output::for_each_tuple!($each [] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7);
    };
    ($each:ident [$($done:tt)*]) => {};
    ($each:ident [$($done:tt)*] $name:ident $index:tt $($rest:tt)*) => {
        $each!($($done)* $name $index);
        $crate::output::for_each_tuple!($each [$($done)* $name $index] $($rest)*);
    };
}
pub(crate) use for_each_tuple;

macro_rules! tuple {
    ($($name:ident $index:tt)+) => {
        impl<$($name: Schema),+> Schema for ($($name,)+) {
            fn schema() -> String {
                schema("Tuple", &[$($name::schema()),+])
            }
        }

        impl<$($name: sealed::Output),+> sealed::Output for ($($name,)+) {
            fn into_owned(self) -> Result<Owned> {
                array(&[$(self.$index.into_owned()?),+])
            }
        }
    };
}

for_each_tuple!(tuple);
