//! Error objects and the thread's error slot.

use crate::abi::pointers::{Bytes, Handle, Out, Text, produce};
use crate::base::{Error, ErrorKind};
use crate::function::raised;
use crate::object::{ByteArray, Object};

fn kind_of(name: &Text) -> ErrorKind {
    if name.bytes().is_some() { ErrorKind::new(name.lossy()) } else { ErrorKind::RUNTIME }
}

pub extern "C" fn TVMFFIErrorMoveFromRaised(out: Out<'_, Option<Object>>) {
    out.map(|out| out.write(raised::replace(None)));
}

pub extern "C" fn TVMFFIErrorSetRaised(error: Handle) {
    raised::replace(error.object().cloned());
}

pub extern "C" fn TVMFFIErrorSetRaisedFromCStr(kind: Text, message: Text) {
    raised::raise(Error::new(kind_of(&kind), message.lossy()));
}

/// # Safety
/// `parts` is null or holds `count` items.
pub unsafe extern "C" fn TVMFFIErrorSetRaisedFromCStrParts(
    kind: Text,
    parts: *const Text,
    count: i32,
) {
    let parts = if parts.is_null() {
        &[]
    } else {
        // SAFETY: `parts` is not null, so the caller's array has `count` C string pointers, which
        // is what a `Text` wraps.
        unsafe { std::slice::from_raw_parts(parts, count.max(0) as usize) }
    };
    raised::raise(Error::new(kind_of(&kind), parts.iter().map(Text::lossy).collect::<String>()));
}

fn create(
    kind: &Bytes,
    message: &Bytes,
    backtrace: &Bytes,
    extras: [Option<&Object>; 2],
) -> crate::Result<Object> {
    let (kind, message) =
        (kind.need_text("a kind")?, String::from_utf8_lossy(message.need("a message")?));
    let [cause, context] = extras.map(Option::<&Object>::cloned);
    Ok(raised::to_object(
        Error::new(ErrorKind::new(kind), message),
        backtrace.need("").unwrap_or_default(),
        cause,
        context,
    ))
}

pub extern "C" fn TVMFFIErrorCreate(
    kind: Bytes,
    message: Bytes,
    backtrace: Bytes,
    out: Out<'_, Object>,
) -> i32 {
    produce("TVMFFIErrorCreate", out, || create(&kind, &message, &backtrace, [None; 2]))
}

pub extern "C" fn TVMFFIErrorCreateWithCauseAndExtraContext(
    kind: Bytes,
    message: Bytes,
    backtrace: Bytes,
    cause: Handle,
    context: Handle,
    out: Out<'_, Object>,
) -> i32 {
    produce("TVMFFIErrorCreateWithCauseAndExtraContext", out, || {
        create(&kind, &message, &backtrace, [cause.object(), context.object()])
    })
}

/// No backtraces are collected.
pub extern "C" fn TVMFFIBacktrace(
    _file: Text,
    _line: i32,
    _function: Text,
    _cross_boundary: i32,
) -> &'static ByteArray {
    &ByteArray::EMPTY
}
