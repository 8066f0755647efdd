use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use smallvec::SmallVec;

use crate::base::{Context, Error, Result, error};
use crate::object::convert::for_each_tuple;
use crate::object::{Argument, FromValue, Value, ValueRef};

/// The arguments of a call: a tuple of up to twelve [`Argument`]s, or an array, a slice or
/// a `&Vec` of any length. Sealed.
///
/// A single argument is written `(x,)`, and none `()`.
pub trait Arguments: sealed::Arguments {}
impl<T: sealed::Arguments> Arguments for T {}

pub(crate) mod sealed {
    use super::{Result, ValueRef};

    pub trait Arguments {
        fn lend_all(self, call: impl FnOnce(&[ValueRef<'_>]) -> Result<()>) -> Result<()>;
    }
}

/// Calls `call` with the arguments as values.
#[inline]
pub(crate) fn lend_all(
    args: impl Arguments,
    call: impl FnOnce(&[ValueRef<'_>]) -> Result<()>,
) -> Result<()> {
    args.lend_all(call)
}

impl sealed::Arguments for () {
    #[inline]
    fn lend_all(self, call: impl FnOnce(&[ValueRef<'_>]) -> Result<()>) -> Result<()> {
        call(&[])
    }
}

#[inline]
fn lend<'a>(
    argument: &'a impl Argument,
    temporary: &'a mut Value,
    position: usize,
) -> Result<ValueRef<'a>> {
    let raw = argument.lend(temporary).context(|| format!("argument {position}"))?;
    // SAFETY: the argument and the temporary are borrowed for as long as the result.
    Ok(unsafe { ValueRef::from_raw(raw) })
}

/// Implements `Arguments` for what can be viewed as a slice.
macro_rules! sequences {
    ($(<$(const $len:ident)?> $sequence:ty),*) => {$(
        impl<T: Argument, $(const $len: usize)?> sealed::Arguments for $sequence {
            fn lend_all(self, call: impl FnOnce(&[ValueRef<'_>]) -> Result<()>) -> Result<()> {
                self.as_slice().lend_all(call)
            }
        }
    )*};
}

sequences!(<const N> [T; N], <const N> &[T; N], <> &Vec<T>);

impl<T: Argument> sealed::Arguments for &[T] {
    #[inline]
    fn lend_all(self, call: impl FnOnce(&[ValueRef<'_>]) -> Result<()>) -> Result<()> {
        let (mut temporaries, mut lent) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 8]>::new());
        for (position, argument) in self.iter().enumerate() {
            let mut temporary = Value::NONE;
            let raw = lend(argument, &mut temporary, position)?.raw;
            // SAFETY: the value points to the argument, or to an object that `temporaries` keeps.
            lent.push(unsafe { ValueRef::from_raw(raw) });
            if T::BUILDS {
                temporaries.push(temporary);
            }
        }
        call(&lent)
    }
}

/// What a `T` builds in order to lend itself. Where that is nothing, it compiles to nothing.
struct Temporary<T: Argument>(ManuallyDrop<Value>, PhantomData<T>);

impl<T: Argument> Drop for Temporary<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if T::BUILDS {
            *self.0 = Value::NONE;
        }
    }
}

macro_rules! tuple {
    ($($name:ident $index:tt)+) => {
        impl<$($name: Argument),+> sealed::Arguments for ($($name,)+) {
            #[inline]
            fn lend_all(self, call: impl FnOnce(&[ValueRef<'_>]) -> Result<()>) -> Result<()> {
                let mut temporaries = ($(Temporary::<$name>(ManuallyDrop::default(), PhantomData),)+);
                call(&[$(lend(&self.$index, &mut temporaries.$index.0, $index)?),+])
            }
        }
    };
}

for_each_tuple!(tuple);

/// The arguments of a named function, read with errors that give the name and the position.
#[derive(Clone, Copy)]
pub(crate) struct CallArgs<'a> {
    pub(crate) name: &'a str,
    pub(crate) values: &'a [ValueRef<'a>],
}

impl<'a> CallArgs<'a> {
    #[inline]
    pub(crate) fn len(self) -> usize {
        self.values.len()
    }

    #[inline]
    pub(crate) fn expect_len(self, expected: usize) -> Result<()> {
        if self.len() == expected { Ok(()) } else { Err(self.wrong_count("", expected)) }
    }

    #[inline]
    pub(crate) fn at(self, position: usize) -> Result<&'a ValueRef<'a>> {
        self.values
            .get(position)
            .ok_or_else(|| self.wrong_count("at least ", position.saturating_add(1)))
    }

    #[inline(always)]
    pub(crate) fn get<T: FromValue<'a>>(self, position: usize) -> Result<T> {
        self.at(position)?.get().map_err(|cause| self.at_fault(position, cause))
    }

    /// An argument that may be left out, or be none.
    #[inline]
    pub(crate) fn optional<T: FromValue<'a>>(self, position: usize) -> Result<Option<T>> {
        if position < self.len() { self.get(position) } else { Ok(None) }
    }

    /// The arguments from `position` on.
    #[inline]
    pub(crate) fn rest(self, position: usize) -> Result<&'a [ValueRef<'a>]> {
        self.values.get(position..).ok_or_else(|| self.wrong_count("at least ", position))
    }

    #[inline(always)]
    pub(crate) fn at_fault(self, position: usize, cause: Error) -> Error {
        at_fault(self.name, position, cause)
    }

    #[inline(always)]
    pub(super) fn wrong_count(self, qualifier: &str, expected: usize) -> Error {
        wrong_count(self.name, qualifier, expected, self.len())
    }
}

// These take scalars: passing them a whole `CallArgs` would keep it in memory on the fast path too.
#[cold]
fn at_fault(name: &str, position: usize, cause: Error) -> Error {
    cause.context(format_args!("{name}: argument {position}"))
}

#[cold]
fn wrong_count(name: &str, qualifier: &str, expected: usize, given: usize) -> Error {
    let plural = if expected == 1 { "" } else { "s" };
    error!(TYPE, "{name}: expected {qualifier}{expected} argument{plural}, got {given}")
}
