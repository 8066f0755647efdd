use std::any::TypeId;
use std::ffi::c_void;
use std::{fmt, ptr, slice};

use super::adapt::{self, Recipient};
use super::closure::Label;
use super::holdings::{Holdings, Holds};
use super::{Arguments, IntoFunction, raised};
use crate::base::{Context, Result, catch_panic, ensure};
use crate::device::workspace;
use crate::object::convert::{object_conversions, sealed};
use crate::object::{Body, FromValue, Object, RawValue, Ref, Value, ValueRef, type_index};

/// tvm-ffi's calling convention: 0 on success, or else the error is in the thread's slot.
///
/// The parameters are the pointer that the entry was made for, the arguments, their count and a
/// place for the result. The caller keeps that many values valid until the call returns, and owns
/// the result of a call that succeeds.
pub type SafeCall = unsafe extern "C" fn(*mut c_void, *const RawValue, i32, *mut RawValue) -> i32;

/// The body of a function that is made here.
pub(crate) trait Callable: Send + Sync + Sized + 'static {
    /// The entry for C callers, if they should not go through `call`.
    const FROM_C: Option<SafeCall> = None;

    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value>;

    /// A call whose caller is C code, which can promise more about its arguments.
    #[inline]
    fn call_for_c(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        self.call(args)
    }

    /// Whether its signature asks for the running model.
    fn takes_model(&self) -> bool {
        false
    }

    /// As [`Holds::declare`].
    fn declare(&self, _: &mut Holdings) {}
}

impl<F: Fn(&[ValueRef<'_>]) -> Result<Value> + Send + Sync + 'static> Callable for F {
    #[inline(always)]
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        self(args)
    }
}

#[repr(C)]
struct EntryPoints {
    from_c: SafeCall,
    /// C++ callers use this in place of `from_c` unless it is null.
    from_cpp: usize,
    from_rust: unsafe fn(&Object, &[ValueRef<'_>], &mut Value) -> Result<()>,
    declare: unsafe fn(&Object, &mut Holdings),
    body_type: TypeId,
    has_own_c_entry: bool,
    takes_model: bool,
}

#[repr(C)]
struct FunctionBody<T> {
    entries: EntryPoints,
    callable: T,
}

// SAFETY: every function made here starts with `EntryPoints`, whose first two fields are tvm-ffi's.
// Only that part is read before `body_type` has been compared.
unsafe impl<T: Send + Sync + 'static> Body for FunctionBody<T> {
    const TYPE_INDEX: i32 = type_index::FUNCTION;
}

/// A function that takes any number of values and returns one.
///
/// It may be a Rust closure, a compiled kernel, or a callback from C or Python. Clones share it,
/// and it keeps its module alive.
///
/// ```
/// # use packrt::Function;
/// let repeat = Function::new(|text: &str, times: usize| text.repeat(times));
/// assert_eq!(repeat.call::<String>(("ab", 2))?, "abab");
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone)]
#[repr(transparent)]
pub struct Function(Object);

impl Function {
    /// Wraps a closure of up to twelve [`Parameter`](crate::Parameter)s.
    ///
    /// It returns any [`IntoValue`](crate::IntoValue), which may be a `Result`. If it panics, its
    /// caller gets an error. To be told which model calls it, it takes a
    /// [`RunningModel`](crate::RunningModel).
    pub fn new<Marker>(closure: impl IntoFunction<Marker>) -> Self {
        closure.into_function(Label::new("closure"))
    }

    /// Wraps a closure that examines its arguments itself.
    pub fn packed<F>(closure: F) -> Self
    where
        F: Fn(&[ValueRef<'_>]) -> Result<Value> + Send + Sync + 'static,
    {
        Self::from_callable(Boxed(Box::new(closure)))
    }

    /// Like [`packed`](Self::packed), for a closure that needs other functions or their owners.
    pub(crate) fn holding<S: Holds, F>(state: S, body: F) -> Self
    where
        F: Fn(&S, &[ValueRef<'_>]) -> Result<Value> + Send + Sync + 'static,
    {
        Self::from_callable(Holding(Box::new((state, body))))
    }

    pub(crate) fn from_callable<T: Callable>(callable: T) -> Self {
        let entries = EntryPoints {
            from_c: T::FROM_C.unwrap_or(call_from_c::<T>),
            from_cpp: 0,
            from_rust: call_from_rust::<T>,
            declare: declare_body::<T>,
            body_type: TypeId::of::<T>(),
            has_own_c_entry: T::FROM_C.is_some(),
            takes_model: callable.takes_model(),
        };
        Self(Ref::new(FunctionBody { entries, callable }).into_object())
    }

    /// Calls the function with a tuple of arguments, and converts its result.
    ///
    /// # Errors
    /// If the function fails, or its result is not an `R`.
    #[inline]
    pub fn call<R: for<'a> FromValue<'a>>(&self, args: impl Arguments) -> Result<R> {
        let mut result = Value::NONE;
        args.lend_all(|args| self.call_into(args, &mut result))?;
        result.get().context(|| "the function's result")
    }

    /// Calls the function and discards any result, as for a kernel that writes to its arguments.
    ///
    /// # Errors
    /// If the function fails.
    #[inline]
    pub fn run(&self, args: impl Arguments) -> Result<()> {
        let mut result = Value::NONE;
        args.lend_all(|args| self.call_into(args, &mut result))
    }

    /// Calls the function with values as they are, converting neither them nor the result.
    ///
    /// # Errors
    /// If the function fails.
    #[inline]
    pub fn call_packed(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        let mut result = Value::NONE;
        self.call_into(args, &mut result).map(|()| result)
    }

    /// Replaces `result` once the call has succeeded. Moving a value that was just written stalls.
    #[inline]
    pub(crate) fn call_into(&self, args: &[ValueRef<'_>], result: &mut Value) -> Result<()> {
        match self.entries() {
            // SAFETY: `from_callable` set `from_rust` for the type of this same object's body.
            Some(entries) => unsafe { (entries.from_rust)(&self.0, args, result) },
            None => self.call_foreign(args, result),
        }
    }

    // Out of line, so that a call of a Rust closure takes no jump round it.
    #[cold]
    fn call_foreign(&self, args: &[ValueRef<'_>], result: &mut Value) -> Result<()> {
        // SAFETY: whoever loaded the function's library vouched that it takes any valid arguments,
        // and `adapt::call` claims their tensors for the call.
        *result = adapt::call(args, Recipient::Callback, |args| unsafe { self.call_for_c(args) })?;
        Ok(())
    }

    /// Calls the function as C code would.
    ///
    /// # Safety
    /// The arguments are what the function's C callers may pass.
    #[inline]
    pub(crate) unsafe fn call_for_c(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        // SAFETY: a function object starts with its entry, which takes the object as `self`.
        unsafe { call_safe(self.0.cell::<SafeCall>().read(), self.0.as_ptr().cast(), args) }
    }

    #[inline]
    fn entries(&self) -> Option<&EntryPoints> {
        self.0.downcast::<FunctionBody<()>>().map(|body| &body.entries)
    }

    /// Whether a C caller's arguments go straight to C or C++ code, or to a device kernel.
    pub(crate) fn is_c_code(&self) -> bool {
        self.entries().is_none_or(|entries| entries.has_own_c_entry)
    }

    pub(crate) fn takes_model(&self) -> bool {
        self.entries().is_some_and(|entries| entries.takes_model)
    }

    /// Lists what the function itself owns.
    pub(crate) fn declare_contents(&self, held: &mut Holdings) {
        // SAFETY: `from_callable` set `declare` for the type of this same object's body.
        self.entries().inspect(|entries| unsafe { (entries.declare)(&self.0, held) });
    }

    /// The function in `value`, without counting a reference.
    #[inline]
    pub(crate) fn of<'a>(value: &'a ValueRef<'_>) -> Option<&'a Self> {
        let object = value.object().filter(|object| object.type_index() == type_index::FUNCTION);
        // SAFETY: `Function` is a transparent wrapper of a function object.
        object.map(|object| unsafe { &*ptr::from_ref(object).cast() })
    }

    /// The function's body, if it is a `T`.
    #[inline]
    pub(crate) fn downcast<T: Callable>(&self) -> Option<&T> {
        // SAFETY: the body's type was just compared.
        (self.entries()?.body_type == TypeId::of::<T>())
            .then(|| unsafe { Self::body_at(self.0.as_ptr().cast()) })
    }

    /// # Safety
    /// `object` is a function made from a `T`, and lives for `'a`.
    #[inline]
    pub(crate) unsafe fn body_at<'a, T>(object: *mut c_void) -> &'a T {
        // SAFETY: the caller's object is a header followed directly by a `FunctionBody<T>`, and it
        // lives for `'a`.
        unsafe {
            &(*object.cast::<crate::object::Header>().add(1).cast::<FunctionBody<T>>()).callable
        }
    }

    #[inline]
    pub(crate) fn object(&self) -> &Object {
        &self.0
    }

    #[inline]
    pub(crate) fn into_object(self) -> Object {
        self.0
    }
}

/// Keeps a closure of any size and alignment out of the object.
struct Boxed<F>(Box<F>);

impl<F: Callable> Callable for Boxed<F> {
    #[inline(always)]
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        self.0.call(args)
    }
}

struct Holding<S, F>(Box<(S, F)>);

impl<S: Holds, F> Callable for Holding<S, F>
where
    F: Fn(&S, &[ValueRef<'_>]) -> Result<Value> + Send + Sync + 'static,
{
    #[inline(always)]
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        let (state, body) = &*self.0;
        body(state, args)
    }

    fn declare(&self, held: &mut Holdings) {
        self.0.0.declare(held);
    }
}

/// # Safety
/// `object` is a function made from a `T`.
unsafe fn declare_body<T: Callable>(object: &Object, held: &mut Holdings) {
    // SAFETY: the caller's `object` was made from a `T`, and its borrow outlasts the call.
    unsafe { Function::body_at::<T>(object.as_ptr().cast()) }.declare(held);
}

/// # Safety
/// `object` is a function made from a `T`.
unsafe fn call_from_rust<T: Callable>(
    object: &Object,
    args: &[ValueRef<'_>],
    result: &mut Value,
) -> Result<()> {
    catch_panic(|| {
        // SAFETY: the caller's `object` was made from a `T`, and its borrow outlasts the call.
        result.set(unsafe { Function::body_at::<T>(object.as_ptr().cast()) }.call(args)?);
        Ok(())
    })
}

/// # Safety
/// `object` is a function made from a `T`, and the rest follows [`SafeCall`].
pub(crate) unsafe extern "C" fn call_from_c<T: Callable>(
    object: *mut c_void,
    args: *const RawValue,
    count: i32,
    result: *mut RawValue,
) -> i32 {
    // SAFETY: `from_callable` gives this entry only to functions made from a `T`, and the caller
    // holds `object`. The other three follow `SafeCall`, as `answer_c` needs.
    unsafe { answer_c(args, count, result, |args| Function::body_at::<T>(object).call_for_c(args)) }
}

/// Runs `body` for a C caller.
///
/// # Safety
/// The arguments follow [`SafeCall`].
#[inline]
pub(crate) unsafe fn answer_c(
    args: *const RawValue,
    count: i32,
    result: *mut RawValue,
    body: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> i32 {
    // SAFETY: by `SafeCall`, `args` holds `count` values that are valid until this returns, and
    // `result` has room for a value unless it is null.
    raised::status(|| unsafe {
        let value = body(arguments_from_c(args, count)?)?;
        if !result.is_null() {
            result.write(value.into_raw());
        }
        Ok(())
    })
}

/// # Safety
/// `args` is null, or holds `count` values that are valid for `'a`.
#[inline]
pub(crate) unsafe fn arguments_from_c<'a>(
    args: *const RawValue,
    count: i32,
) -> Result<&'a [ValueRef<'a>]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(
        count > 0 && !args.is_null(),
        VALUE,
        "expected an array of arguments, got {count} at {args:?}"
    );
    // SAFETY: `args` is not null and `count` is positive, so the caller has that many values there,
    // valid for `'a`. `ValueRef` is a transparent `RawValue`.
    Ok(unsafe { slice::from_raw_parts(args.cast(), count as usize) })
}

/// Calls native code in tvm-ffi's convention.
///
/// # Safety
/// `entry` may be called with `this` and these arguments.
#[inline]
pub(crate) unsafe fn call_safe(
    entry: SafeCall,
    this: *mut c_void,
    args: &[ValueRef<'_>],
) -> Result<Value> {
    let (count, mut result) = (i32::try_from(args.len()).unwrap_or(-1), RawValue::NONE);
    // SAFETY: the caller vouches for `entry` and `this`; `args` is laid out as `count` raw values.
    // An entry that returns 0 has left a result that is ours to own.
    unsafe {
        let since = raised::Mark::now();
        match workspace::reclaiming(|| {
            entry(this, args.as_ptr().cast(), count, ptr::from_mut(&mut result))
        }) {
            0 => Value::from_result(result),
            status => Err(since.take(status)),
        }
    }
}

object_conversions!(Function);

impl sealed::FromValue<'_> for Function {
    const IS_OWNED: bool = true;

    #[inline]
    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        Self::of(value).cloned().ok_or_else(|| value.mismatch("a function"))
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:?})", self.0.as_ptr())
    }
}
