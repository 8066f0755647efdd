//! Calls back into the host.

use packrt::Result;

use crate::host::{Any, Owned};
use crate::output::{self, for_each_tuple};
use crate::parameter::{self, Parameter, schemas};

/// A function of the host: a callback that it passed, or one from its registry.
#[derive(Debug)]
pub struct Function(Owned);

impl Function {
    /// The host's global function called `name`.
    ///
    /// # Errors
    /// If there is none.
    pub fn global(name: &str) -> Result<Self> {
        Owned::global(name).map(Self)
    }

    /// Calls it with a tuple of [`Output`](crate::Output)s. The result may borrow nothing.
    ///
    /// The host lent its tensors for the whole call, so the callee must not change them.
    ///
    /// # Errors
    /// If it fails, with the error's own kind, or if its result is not an `R`.
    pub fn call<R: for<'a> Parameter<'a>>(&self, args: impl Arguments) -> Result<R> {
        let result = self.0.call(&args.into_owned()?)?;
        // SAFETY: a tensor borrows from its value, so `R` holds none.
        unsafe { R::read(result.as_any()) }.map_err(|cause| cause.context("the function's result"))
    }
}

schemas!("ffi.Function": Function;);

impl parameter::sealed::Parameter<'_> for Function {
    unsafe fn read(value: &Any) -> Result<Self> {
        Owned::function(value).map(Self).ok_or_else(|| value.mismatch("a function"))
    }
}

impl output::sealed::Output for Function {
    fn into_owned(self) -> Result<Owned> {
        Ok(self.0)
    }
}

/// A tuple of up to eight [`Output`](crate::Output)s. This trait is sealed.
pub trait Arguments: sealed::Arguments {}
impl<T: sealed::Arguments> Arguments for T {}

mod sealed {
    pub trait Arguments {
        fn into_owned(self) -> super::Result<Vec<super::Owned>>;
    }
}

macro_rules! tuple {
    ($($name:ident $index:tt)*) => {
        impl<$($name: output::sealed::Output),*> sealed::Arguments for ($($name,)*) {
            fn into_owned(self) -> Result<Vec<Owned>> {
                Ok(vec![$(self.$index.into_owned()?),*])
            }
        }
    };
}

tuple!();
for_each_tuple!(tuple);
