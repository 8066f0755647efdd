//! Typed closures as packed functions.

use super::slot::{Arity, Slot};
use super::{CallArgs, Callable, Function};
use crate::base::{Error, Result};
use crate::object::convert::for_each_tuple;
use crate::object::{IntoValue, Value, ValueRef};

/// A closure that [`Function::new`] accepts, or a [`Function`]. This trait is sealed.
///
/// `Marker` is inferred; it only tells the implementations apart.
pub trait IntoFunction<Marker>: sealed::IntoFunction<Marker> {}
impl<Marker, T: sealed::IntoFunction<Marker>> IntoFunction<Marker> for T {}

mod sealed {
    pub trait IntoFunction<Marker> {
        fn into_function(self, label: super::Label) -> super::Function;
    }
}

impl sealed::IntoFunction<Function> for Function {
    fn into_function(self, _: Label) -> Function {
        self
    }
}

/// What a closure's errors say about it.
#[derive(Debug)]
pub struct Label {
    /// It appears in errors about the arguments.
    pub(super) name: Box<str>,
    /// Whether it appears in the closure's own errors too.
    pub(super) names_every_error: bool,
    pub(super) ignores_surplus_arguments: bool,
}

impl Label {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.into(), names_every_error: false, ignores_surplus_arguments: false }
    }

    #[cold]
    fn wrong_count(&self, values: &[ValueRef<'_>], (least, most): (usize, usize)) -> Error {
        let args = CallArgs { name: &self.name, values };
        match values.len() < least {
            _ if least == most => args.wrong_count("", least),
            true => args.wrong_count("at least ", least),
            false => args.wrong_count("at most ", most),
        }
    }

    #[cold]
    fn at_fault(&self, position: usize, cause: Error) -> Error {
        CallArgs { name: &self.name, values: &[] }.at_fault(position, cause)
    }

    #[cold]
    fn failed(&self, cause: Error) -> Error {
        if self.names_every_error { cause.context(&self.name) } else { cause }
    }
}

/// The fewest and the most values that these parameters take.
const fn counts(arities: &[Arity]) -> (usize, usize) {
    let (mut least, mut most, mut position) = (0, arities.len(), 0);
    while position < arities.len() {
        match arities[position] {
            Arity::One => least = position + 1,
            Arity::Omissible => {}
            Arity::Rest => most = usize::MAX,
        }
        position += 1;
    }
    (least, most)
}

struct Typed<F> {
    body: F,
    takes_model: bool,
}

fn typed(
    takes_model: bool,
    body: impl Fn(&[ValueRef<'_>]) -> Result<Value> + Send + Sync + 'static,
) -> Function {
    Function::from_callable(Typed { body, takes_model })
}

impl<F: Callable> Callable for Typed<F> {
    #[inline(always)]
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        self.body.call(args)
    }

    fn takes_model(&self) -> bool {
        self.takes_model
    }
}

macro_rules! closure {
    ($($name:ident $index:tt)*) => {
        // The first bound infers the types. The second makes the closure accept any lifetime, so it
        // cannot keep a borrowed argument.
        impl<Closure, Output, $($name),*> sealed::IntoFunction<fn($($name),*) -> Output> for Closure
        where
            Closure: Fn($($name),*) -> Output + Send + Sync + 'static,
            Closure: for<'a> Fn($($name::Read<'a>),*) -> Output,
            Output: IntoValue,
            $($name: Slot,)*
        {
            #[allow(non_snake_case, reason = "a variable for each type")]
            fn into_function(self, label: Label) -> Function {
                #[inline(always)]
                #[allow(clippy::too_many_arguments, reason = "one for each type")]
                fn apply<Output, $($name),*>(closure: &impl Fn($($name),*) -> Output, $($name: $name),*) -> Output {
                    closure($($name),*)
                }
                // Boxed, the closure may have any alignment.
                let closure = Box::new(self);
                typed(false $(|| $name::IS_MODEL)*, #[inline(always)] move |values| {
                    let (least, most) = const { counts(&[$($name::ARITY),*]) };
                    if values.len() < least || values.len() > most && !label.ignores_surplus_arguments {
                        return Err(label.wrong_count(values, (least, most)));
                    }
                    $(let $name = $name::read(values, $index).map_err(|cause| label.at_fault($index, cause))?;)*
                    apply(&*closure, $($name),*).into_value().map_err(|cause| label.failed(cause))
                })
            }
        }
    };
}

closure!();
for_each_tuple!(closure);
