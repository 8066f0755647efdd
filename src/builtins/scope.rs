use crate::base::Result;
use crate::device::memory::expect_global_scope;
use crate::object::ValueRef;
use crate::object::convert::sealed;

/// A parameter that names a memory scope, which must be the ordinary one.
pub(super) struct GlobalScope;

impl sealed::FromValue<'_> for GlobalScope {
    #[inline]
    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        // Models pass this for every allocation.
        if value.text_bytes() != Some(b"global") {
            expect_global_scope(value.get()?)?;
        }
        Ok(Self)
    }
}

impl sealed::Parameter for GlobalScope {
    type Borrowed<'a> = Self;
}
