//! How the parameters of a typed closure take their values from a call.

use std::ops::Deref;

use crate::base::{Context, Result, error};
use crate::object::{FromValue, Parameter, ValueRef};

/// How many of a call's values a parameter takes.
#[derive(Clone, Copy, Debug)]
pub enum Arity {
    One,
    /// One, if the call has that many.
    Omissible,
    /// All that remain.
    Rest,
}

/// A [`Parameter`], or one of the kinds of parameter that are more than a conversion.
pub trait Slot {
    /// This type with its lifetime, if any, set to `'a`.
    type Read<'a>;

    const ARITY: Arity = Arity::One;
    /// Whether a model passes itself here.
    const IS_MODEL: bool = false;

    /// `values` has been checked against the arity of this parameter and those before it.
    fn read<'a>(values: &'a [ValueRef<'a>], position: usize) -> Result<Self::Read<'a>>;
}

impl<T: Parameter> Slot for T {
    type Read<'a> = T::Borrowed<'a>;

    #[inline(always)]
    fn read<'a>(values: &'a [ValueRef<'a>], position: usize) -> Result<Self::Read<'a>> {
        values[position].get()
    }
}

/// A parameter near the end that a caller may leave out, or set to none.
pub(crate) struct Omissible<T>(pub(crate) Option<T>);

impl<T: Parameter> Slot for Omissible<T> {
    type Read<'a> = Omissible<T::Borrowed<'a>>;

    const ARITY: Arity = Arity::Omissible;

    #[inline(always)]
    fn read<'a>(values: &'a [ValueRef<'a>], position: usize) -> Result<Self::Read<'a>> {
        values.get(position).map_or(Ok(None), ValueRef::get).map(Omissible)
    }
}

/// The last parameter of a function that takes any number of values.
#[derive(Clone, Copy)]
pub(crate) struct Rest<'a> {
    values: &'a [ValueRef<'a>],
    /// The position of the first in the whole call.
    start: usize,
}

impl Slot for Rest<'_> {
    type Read<'a> = Rest<'a>;

    const ARITY: Arity = Arity::Rest;

    #[inline(always)]
    fn read<'a>(values: &'a [ValueRef<'a>], start: usize) -> Result<Rest<'a>> {
        Ok(Rest { values: values.get(start..).unwrap_or_default(), start })
    }
}

impl<'a> Rest<'a> {
    /// One of the values. An error gives its position in the whole call.
    #[inline(always)]
    pub(crate) fn at<T: FromValue<'a>>(self, index: usize) -> Result<T> {
        let (position, given) = (self.start + index, self.start + self.values.len());
        match self.values.get(index) {
            Some(value) => value.get().context(|| format!("argument {position}")),
            None => Err(error!(TYPE, "expected more than {position} arguments, got {given}")),
        }
    }

    /// Every value, as one type.
    pub(crate) fn each<T: FromValue<'a>>(self) -> impl Iterator<Item = Result<T>> {
        (0..self.values.len()).map(move |index| self.at(index))
    }
}

impl<'a> Deref for Rest<'a> {
    type Target = [ValueRef<'a>];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        self.values
    }
}
