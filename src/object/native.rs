//! Rust values as objects.

use std::any::TypeId;
use std::fmt;
use std::ops::Deref;
use std::ptr;

use super::convert::sealed;
use super::{Body, Object, RawValue, Ref, Value, ValueRef, type_index as ty, types};
use crate::base::Result;

/// A Rust type whose values compiled code may hold. Items that are added later will have defaults.
pub trait NativeType: Send + Sync + 'static {
    /// The type's name in messages and in TVM's table of types, such as `demo.KvCache`.
    const TYPE_KEY: &'static str;
}

/// A Rust value that compiled code, C and Python can hold and hand back. Clones share it.
///
/// A closure takes one as `Native<T>` or `&Native<T>`, and gets a type error for any other object.
/// Threads may share the value, so state that changes goes behind a lock or into atomics.
///
/// ```
/// # use std::sync::Mutex;
/// # use packrt::{Function, Native, NativeType, Value};
/// struct History(Mutex<Vec<i64>>);
///
/// impl NativeType for History {
///     const TYPE_KEY: &'static str = "docs.History";
/// }
///
/// let create = Function::new(|| Native::new(History(Mutex::default())));
/// let push = Function::new(|history: &Native<History>, token: i64| {
///     history.0.lock().unwrap().push(token)
/// });
/// let history: Value = create.call(())?;
/// push.run((&history, 7))?;
/// assert_eq!(*history.get::<&Native<History>>()?.0.lock().unwrap(), [7]);
/// assert!(push.run(("no history", 7)).is_err());
/// # Ok::<(), packrt::Error>(())
/// ```
#[repr(transparent)]
pub struct Native<T: NativeType>(Ref<NativeBody<Box<T>>>);

#[repr(C)]
struct NativeBody<V> {
    rust_type: TypeId,
    /// Boxed, so that it may have any alignment.
    value: V,
}

// SAFETY: no other object with a registered index is made here, and each starts with `rust_type`.
unsafe impl<V: Send + Sync + 'static> Body for NativeBody<V> {
    const TYPE_INDEX: i32 = ty::FIRST_REGISTERED;

    #[inline(always)]
    fn has_index(index: i32) -> bool {
        index >= ty::FIRST_REGISTERED
    }
}

impl<T: NativeType> Native<T> {
    /// Moves `value` into a new object. It is dropped by whichever thread lets go last.
    ///
    /// # Errors
    /// If a built-in type or a C++ class has the type's key.
    pub fn new(value: T) -> Result<Self> {
        let index = types::register_native(T::TYPE_KEY)?;
        let body = NativeBody { rust_type: TypeId::of::<T>(), value: Box::new(value) };
        // SAFETY: the index was registered for Rust values, so it is one that this body has.
        Ok(Self(unsafe { Ref::with_index(body, index) }))
    }

    #[inline]
    pub(crate) fn downcast(object: &Object) -> Option<&Self> {
        let is_same_type = object.downcast::<NativeBody<()>>()?.rust_type == TypeId::of::<T>();
        // SAFETY: `new` made the object from a `T`, and `Native` is a transparent reference to it.
        is_same_type.then(|| unsafe { &*ptr::from_ref(object).cast() })
    }

    #[inline]
    pub(crate) fn object(&self) -> &Object {
        self.0.object()
    }
}

impl<T: NativeType> Deref for Native<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: NativeType> Clone for Native<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: NativeType> fmt::Debug for Native<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Native({}, {:?})", T::TYPE_KEY, self.object().as_ptr())
    }
}

impl<T: NativeType> From<Native<T>> for Value {
    fn from(native: Native<T>) -> Self {
        Self::from_object(native.0.into_object())
    }
}

impl<T: NativeType> sealed::IntoValue for Native<T> {
    fn into_value(self) -> Result<Value> {
        Ok(self.into())
    }
}

// SAFETY: `self` keeps the object alive.
unsafe impl<T: NativeType> sealed::Argument for Native<T> {
    #[inline]
    fn lend(&self, _: &mut Value) -> Result<RawValue> {
        Ok(RawValue::object(self.object()))
    }
}

impl<'a, T: NativeType> sealed::FromValue<'a> for &'a Native<T> {
    #[inline]
    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        value.object().and_then(Native::downcast).ok_or_else(|| value.mismatch(T::TYPE_KEY))
    }
}

impl<T: NativeType> sealed::FromValue<'_> for Native<T> {
    const IS_OWNED: bool = true;

    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        value.get::<&Self>().cloned()
    }
}

impl<T: NativeType> sealed::Parameter for Native<T> {
    type Borrowed<'a> = Self;
}

impl<T: NativeType> sealed::Parameter for &Native<T> {
    type Borrowed<'a> = &'a Native<T>;
}
