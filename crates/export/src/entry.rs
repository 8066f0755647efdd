//! The steps of a call from the host, which the attribute's expansion puts together.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use packrt::{Error, ErrorKind, Result};

use crate::host::{self, Any, Owned};
use crate::{Output, Parameter};

/// What a call gives the host.
pub type Outcome = Result<Owned>;

/// Runs `body` for the host. It cannot keep its arguments, since it must accept any lifetime.
///
/// # Safety
/// `args` holds `count` values that are valid for the call, and `result` has room for one.
#[inline(always)]
pub unsafe fn enter<const N: usize>(
    name: &str,
    args: *const Any,
    count: i32,
    result: *mut Any,
    body: impl FnOnce(&[Any; N]) -> Result<Owned>,
) -> i32 {
    if count as usize != N {
        return wrong_count(name, N, count);
    }
    let args = if N == 0 { std::ptr::dangling() } else { args.cast() };
    // SAFETY: there are `N` arguments, and the host takes over the result's reference.
    let call = || unsafe { body(&*args).map(|value| result.write(value.into_any())) };
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => fail(name, error),
        Err(panic) => panicked(name, panic),
    }
}

#[cold]
fn fail(name: &str, error: Error) -> i32 {
    host::raise(&error.context(name));
    -1
}

#[cold]
fn wrong_count(name: &str, expected: usize, given: i32) -> i32 {
    let plural = if expected == 1 { "" } else { "s" };
    fail(
        name,
        Error::new(ErrorKind::TYPE, format!("expected {expected} argument{plural}, got {given}")),
    )
}

#[cold]
fn panicked(name: &str, panic: Box<dyn std::any::Any + Send>) -> i32 {
    let text = panic.downcast_ref().copied().or_else(|| panic.downcast_ref().map(String::as_str));
    fail(
        name,
        Error::new(ErrorKind::RUNTIME, format!("panicked: {}", text.unwrap_or("with no message"))),
    )
}

/// # Safety
/// The result is not used until [`check_apart`] has passed for it and each other argument, both ways.
#[inline(always)]
pub unsafe fn read<'a, T: Parameter<'a>>(value: &'a Any, label: &str) -> Result<T> {
    // SAFETY: that check is the one that this asks for.
    unsafe { T::read(value) }.map_err(|cause| cause.context(label))
}

/// Refuses a call in which one argument may write what another covers.
#[inline(always)]
pub fn check_apart<'a, W: Parameter<'a>>(
    (written, written_label): (&W, &str),
    (other, other_label): (&impl Parameter<'a>, &str),
) -> Result<()> {
    #[cold]
    fn overlap(written: &str, other: &str) -> Error {
        Error::new(
            ErrorKind::VALUE,
            format!("{written} is written, and shares memory with {other}"),
        )
    }
    if W::WRITES && other.touches(&written.written()) {
        Err(overlap(written_label, other_label))
    } else {
        Ok(())
    }
}

/// Hands a result over.
#[inline(always)]
pub fn finish(result: impl Output) -> Result<Owned> {
    result.into_owned()
}

/// An argument in a call that is never made, from which its type is inferred.
pub fn never<T>(_: PhantomData<T>) -> T {
    unreachable!("only the types of this call are used")
}

/// The schema of what `call` would return.
pub fn result_of<R: Output>(_call: impl FnOnce() -> R) -> String {
    R::schema()
}

/// The schema of a parameter.
pub fn schema_of<'a, T: Parameter<'a>>(_: PhantomData<T>) -> String {
    T::schema()
}

/// A function's metadata, whose schema is a JSON document inside a string.
pub fn metadata(result: String, parameters: &[String]) -> Result<Owned> {
    let parameters = parameters.join(",");
    let schema = format!(
        r#"{{"type":"ffi.Function","named_args":{{"return":[{result}],"params":[{parameters}]}}}}"#
    );
    // A schema has only printable ASCII, which Rust and JSON quote alike.
    finish(format!(r#"{{"type_schema":{schema:?}}}"#))
}
