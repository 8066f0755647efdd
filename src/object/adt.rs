//! The Relay VM's algebraic data: a constructor's tag, and its fields.

use super::{Native, NativeType, Value, ValueRef};
use crate::base::Result;

/// Relay's tuples have the tag 0. They are plain tuples here, except on their way to a classic client.
pub(crate) struct Adt {
    tag: i32,
    fields: Value,
}

impl NativeType for Adt {
    const TYPE_KEY: &'static str = "runtime.ADT";
}

impl Value {
    pub(crate) fn adt(tag: i32, fields: impl IntoIterator<Item = Result<Value>>) -> Result<Self> {
        Native::new(Adt { tag, fields: Self::array(fields)? }).map(Self::from)
    }
}

impl ValueRef<'_> {
    pub(crate) fn is_adt(&self) -> bool {
        self.object().and_then(Native::<Adt>::downcast).is_some()
    }

    /// The tag and the fields of algebraic data, or of a tuple.
    #[inline]
    pub(crate) fn record(&self) -> Option<(i32, &[Value])> {
        if let Some(items) = self.items() {
            return Some((0, items));
        }
        let adt = Native::<Adt>::downcast(self.object()?)?;
        Some((adt.tag, adt.fields.view().items()?))
    }
}
