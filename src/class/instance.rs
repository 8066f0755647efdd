//! Objects of registered classes.

use std::fmt;
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use super::{Class, attribute_error, fields};
use crate::base::{Context, Error, Result};
use crate::function::{Arguments, Function};
use crate::object::convert::{object_conversions, sealed};
use crate::object::reflection::WRITABLE;
use crate::object::{Argument, FromValue, Object, Value, ValueRef};

/// An object of any [`Class`]. Clones share it, and are equal.
///
/// packrt takes no lock for a field or a method. Whether threads may use one object at the same time
/// is for its library to say, and part of what [`Module::load`](crate::Module::load) is trusted with.
#[derive(Clone, PartialEq, Eq)]
pub struct Instance(pub(super) Object);

impl Instance {
    /// Its class.
    pub fn class(&self) -> Class {
        Class(self.0.type_index())
    }

    /// Calls a method. In a hot loop, look it up once with [`Class::method`].
    ///
    /// # Errors
    /// If there is no such method, it fails, or its result is not an `R`.
    pub fn call<R: for<'a> FromValue<'a>>(&self, method: &str, args: impl Arguments) -> Result<R> {
        let (info, mut result) = (self.class().method_info(method)?, Value::NONE);
        let function: Function = info.function().get()?;
        args.lend_all(|args| {
            let receiver = (!info.is_static()).then(|| ValueRef::of_object(&self.0));
            let args: SmallVec<[_; 8]> = receiver.into_iter().chain(args.iter().copied()).collect();
            function.call_into(&args, &mut result)
        })?;
        result.get().context(|| format!("the result of {}", self.path(method)))
    }

    /// Reads a field.
    ///
    /// # Errors
    /// If there is no such field, or it does not hold a `T`.
    pub fn get<T: for<'a> FromValue<'a>>(&self, field: &str) -> Result<T> {
        // SAFETY: the field was found through this object's own class.
        let value = unsafe { fields::read(&self.0, self.class().field(field)?) };
        value.and_then(|value| value.get()).context(|| format!("reading {}", self.path(field)))
    }

    /// Sets a field.
    ///
    /// # Errors
    /// If there is no such field, it is read-only, or it cannot hold the value.
    pub fn set(&self, field: &str, value: impl Argument) -> Result<()> {
        let info = self.class().field(field)?;
        if !info.has(WRITABLE) {
            return Err(Error::new(
                attribute_error(),
                format!("{} is read-only", self.path(field)),
            ));
        }
        // SAFETY: the field was found through this object's own class.
        let written = unsafe { fields::write(&self.0, info, Value::new(&value)?.as_ref()) };
        written.context(|| format!("setting {}", self.path(field)))
    }

    fn path(&self, member: &str) -> String {
        format!("{}.{member}", self.class().key())
    }

    fn object(&self) -> &Object {
        &self.0
    }

    fn into_object(self) -> Object {
        self.0
    }
}

object_conversions!(Instance);

impl sealed::FromValue<'_> for Instance {
    const IS_OWNED: bool = true;

    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        let object = value.object().ok_or_else(|| value.mismatch("an object"))?;
        Class::at(object.type_index()).map(|_| Self(object.clone()))
    }
}

impl Hash for Instance {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Instance({}, {:?})", self.class().key(), self.0.as_ptr())
    }
}
