use super::{CallArgs, Function};
use crate::object::convert::for_each_tuple;
use crate::object::{IntoValue, Parameter, ValueRef};

/// A closure that [`Function::new`] accepts, or a [`Function`]. This trait is sealed.
///
/// `Marker` is inferred; it only tells the implementations apart.
pub trait IntoFunction<Marker>: sealed::IntoFunction<Marker> {}
impl<Marker, T: sealed::IntoFunction<Marker>> IntoFunction<Marker> for T {}

mod sealed {
    pub trait IntoFunction<Marker> {
        /// `name` appears in errors about the arguments.
        fn into_function(self, name: &str) -> super::Function;
    }
}

impl sealed::IntoFunction<Function> for Function {
    fn into_function(self, _: &str) -> Function {
        self
    }
}

macro_rules! closure {
    ($($name:ident $index:tt)*) => {
        // The first bound infers the types. The second makes the closure accept any lifetime, so it
        // cannot keep a borrowed argument.
        impl<Closure, Output, $($name),*> sealed::IntoFunction<fn($($name),*) -> Output> for Closure
        where
            Closure: Fn($($name),*) -> Output + Send + Sync + 'static,
            Closure: for<'a> Fn($($name::Borrowed<'a>),*) -> Output,
            Output: IntoValue,
            $($name: Parameter,)*
        {
            #[allow(non_snake_case, reason = "a variable for each type")]
            fn into_function(self, name: &str) -> Function {
                #[inline(always)]
                #[allow(clippy::too_many_arguments, reason = "one for each type")]
                fn apply<Output, $($name),*>(closure: &impl Fn($($name),*) -> Output, $($name: $name),*) -> Output {
                    closure($($name),*)
                }
                // Boxed, the closure may have any alignment.
                let (closure, name) = (Box::new(self), Box::<str>::from(name));
                Function::from_callable(move |values: &[ValueRef<'_>]| {
                    // Only a failure reads the name.
                    let args = || CallArgs { name: &name, values };
                    let [$($name),*] = values else {
                        return Err(args().wrong_count("", <[usize]>::len(&[$($index),*])));
                    };
                    $(let $name: $name::Borrowed<'_> =
                        $name.get().map_err(|cause| args().at_fault($index, cause))?;)*
                    apply(&*closure, $($name),*).into_value()
                })
            }
        }
    };
}

closure!();
for_each_tuple!(closure);
