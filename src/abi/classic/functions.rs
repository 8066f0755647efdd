//! Calls in both directions, and the registry.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::{ptr, slice};

use super::boxed::{ClassicHandle, ClassicObject};
use super::errors::take_error;
use super::values;
pub use super::values::Returned;
use crate::abi::ffi::{Finalizer, Resource};
use crate::abi::pointers::{Out, Text, entry, need, produce};
use crate::base::{Result, ensure};
use crate::device::workspace;
use crate::function::adapt::{self, Recipient};
use crate::function::{Callable, Function, raised, registry};
use crate::object::{ByteArray, Value, ValueRef};

/// `TVMBackendPackedCFunc`.
pub(crate) type ClassicKernel =
    unsafe extern "C" fn(*mut u64, *mut i32, i32, *mut u64, *mut i32, *mut c_void) -> i32;
/// `TVMPackedCFunc`.
pub type ClassicCallback =
    unsafe extern "C" fn(*mut u64, *mut i32, i32, *mut Returned, *mut c_void) -> i32;

/// # Safety
/// `kernel` may be called with these arguments.
pub(crate) unsafe fn call_kernel(kernel: ClassicKernel, args: &[ValueRef<'_>]) -> Result<Value> {
    // SAFETY: the caller vouches for `kernel`, and `with_classic` keeps both arrays valid for the
    // call. A kernel that returns 0 has written a result that is ours to own.
    values::with_classic(args, true, |values, codes| unsafe {
        let (count, mut value, mut code) = (values.len() as i32, 0, values::NULL);
        let since = raised::Mark::now();
        match workspace::reclaiming(|| {
            kernel(
                values.as_mut_ptr(),
                codes.as_mut_ptr(),
                count,
                &mut value,
                &mut code,
                ptr::null_mut(),
            )
        }) {
            0 => Returned::adopt((value, code))?.into_native(),
            status => Err(take_error(since, status)),
        }
    })
}

struct Callback {
    function: ClassicCallback,
    resource: Resource,
}

/// A [`Callback`] that does not own its resource.
#[derive(Clone, Copy)]
pub(super) struct CallbackEntry(ClassicCallback, *mut c_void);

impl Callback {
    #[inline]
    fn entry(&self) -> CallbackEntry {
        CallbackEntry(self.function, self.resource.pointer)
    }
}

impl CallbackEntry {
    #[inline]
    pub(super) fn of(function: &Function) -> Option<Self> {
        function.downcast().map(Callback::entry)
    }

    /// # Safety
    /// The function that this came from is alive, and both arrays hold `count` valid items.
    #[inline]
    unsafe fn invoke<T>(
        self,
        values: *mut u64,
        codes: *mut i32,
        count: i32,
        convert: impl FnOnce(&mut Returned) -> Result<T>,
    ) -> Result<T> {
        let (mut returned, since) = (Returned::NONE, raised::Mark::now());
        // SAFETY: the caller vouches for the arrays, and keeps the function alive, so the resource
        // that the client paired with this entry is not yet finalised.
        match unsafe { (self.0)(values, codes, count, &mut returned, self.1) } {
            0 => convert(&mut returned),
            status => Err(take_error(since, status)),
        }
    }
}

impl Callable for Callback {
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        adapt::call(args, Recipient::Callback, |args| {
            // SAFETY: `self` keeps the resource alive, and `with_classic` lends two arrays of one
            // length whose values are valid until it returns.
            values::with_classic(args, false, |values, codes| unsafe {
                self.entry().invoke(
                    values.as_mut_ptr(),
                    codes.as_mut_ptr(),
                    values.len() as i32,
                    |returned| std::mem::replace(returned, Returned::NONE).into_native(),
                )
            })
        })
    }
}

/// # Safety
/// `values` and `codes` hold `count` items, and each value is valid for its code. `result` and
/// `result_code` are null or may be written.
#[inline]
pub unsafe extern "C" fn TVMFuncCall(
    function: ClassicHandle,
    values: *mut u64,
    codes: *mut i32,
    count: i32,
    result: *mut u64,
    result_code: *mut i32,
) -> i32 {
    let has_arguments = !values.is_null() && !codes.is_null() && count >= 0;
    let callback = function.object().and_then(ClassicObject::callback);
    // SAFETY: the handle keeps the callback alive, the caller vouches for the arrays, and the
    // places for the result are not null. They may overlap the arguments, so are written last.
    unsafe {
        match callback.filter(|_| has_arguments && !result.is_null() && !result_code.is_null()) {
            // From one classic client to another, nothing needs converting.
            Some(callback) => raised::status(|| {
                (*result, *result_code) =
                    callback.invoke(values, codes, count, |returned| Ok(returned.take_coded()))?;
                Ok(())
            }),
            None => call_any(function, values, codes, count, result, result_code),
        }
    }
}

/// # Safety
/// `values` and `codes` are null or hold `count` items, and each value is valid for its code.
/// `result` and `result_code` are null or may be written.
#[inline(never)]
unsafe extern "C" fn call_any(
    function: ClassicHandle,
    values: *mut u64,
    codes: *mut i32,
    count: i32,
    result: *mut u64,
    result_code: *mut i32,
) -> i32 {
    let has_arguments = count == 0 || count > 0 && !values.is_null() && !codes.is_null();
    let callee = function
        .object()
        .and_then(ClassicObject::native)
        .and_then(|value| Function::of(value.view()));
    let Some(callee) =
        callee.filter(|_| has_arguments && !result.is_null() && !result_code.is_null())
    else {
        return refuse_call(&function, has_arguments, count);
    };
    // SAFETY: no pointer that is followed is null, and `behind` or the handle keeps the callee
    // alive. The result may overlap the arguments, so it is written last.
    raised::status(|| unsafe {
        let behind = crate::abi::lookup::behind(callee);
        (*result, *result_code) = match CallbackEntry::of(behind.as_deref().unwrap_or(callee)) {
            Some(callback) => {
                callback.invoke(values, codes, count, |returned| Ok(returned.take_coded()))?
            }
            None => call_native(callee, values, codes, count as usize)?,
        };
        Ok(())
    })
}

#[cold]
fn refuse_call(function: &ClassicHandle, has_arguments: bool, count: i32) -> i32 {
    entry("TVMFuncCall", || {
        function.need::<Function>("a function")?;
        ensure!(
            has_arguments,
            VALUE,
            "expected arrays of values and codes, got null or a count of {count}"
        );
        need(None, "places for the result and its code")
    })
}

/// # Safety
/// Unless `count` is 0, `values` and `codes` hold that many items from a C caller, and each value
/// is valid for its code.
#[inline]
unsafe fn call_native(
    function: &Function,
    values: *const u64,
    codes: *const i32,
    count: usize,
) -> Result<(u64, i32)> {
    // SAFETY: unless `count` is 0, both arrays hold that many items, each valid for its code. They
    // come from a C caller, so the function may trust them as it would that caller.
    let value = unsafe {
        match count {
            0 => function.call_for_c(&[]),
            _ => values::with_native(
                slice::from_raw_parts(values, count),
                slice::from_raw_parts(codes, count),
                |args| function.call_for_c(args),
            ),
        }
    };
    Ok(Returned::from_native(value?)?.take_coded())
}

/// # Safety
/// The value is valid for its code.
#[inline]
pub unsafe extern "C" fn TVMCFuncSetReturn(
    slot: Option<&mut Returned>,
    value: Option<&u64>,
    code: Option<&i32>,
    count: i32,
) -> i32 {
    match (slot, value, code, count) {
        (
            Some(Returned::Plain(slot, slot_code)),
            Some(value),
            Some(&code @ (values::INT | values::FLOAT)),
            1,
        ) => {
            (*slot, *slot_code) = (*value, code);
            0
        }
        // SAFETY: our caller vouches that the value is valid for its code, all that this asks.
        (slot, ..) => unsafe { set_return(slot, value, code, count) },
    }
}

/// # Safety
/// The value is valid for its code.
#[inline(never)]
unsafe fn set_return(
    slot: Option<&mut Returned>,
    value: Option<&u64>,
    code: Option<&i32>,
    count: i32,
) -> i32 {
    entry("TVMCFuncSetReturn", || {
        ensure!(count == 1, VALUE, "expected 1 result, got {count}");
        let (slot, coded) = (
            need(slot, "a return handle")?,
            (*need(value, "a value")?, *need(code, "a type code")?),
        );
        // SAFETY: the caller vouches that the value is valid for its code; `coded` copies both.
        *slot = unsafe { Returned::copy_of(coded) }?;
        Ok(())
    })
}

/// # Safety
/// The value is valid for its code.
pub unsafe extern "C" fn TVMCbArgToReturn(value: Option<&mut u64>, code: Option<&mut i32>) -> i32 {
    // SAFETY: the C caller vouches that the value is valid for its code; null is refused inside.
    entry("TVMCbArgToReturn", || unsafe { values::own_argument(value, code) })
}

pub extern "C" fn TVMFuncCreateFromCFunc(
    call: Option<ClassicCallback>,
    pointer: *mut c_void,
    finalizer: Finalizer,
    out: Out<'_, ClassicObject>,
) -> i32 {
    produce("TVMFuncCreateFromCFunc", out, || {
        let function = need(call, "a C function")?;
        ClassicObject::from_value(
            Function::from_callable(Callback {
                function,
                resource: Resource { pointer, finalizer },
            })
            .into(),
        )
    })
}

#[inline]
pub extern "C" fn TVMFuncFree(function: Option<ClassicObject>) -> i32 {
    drop(function);
    0
}

pub extern "C" fn TVMFuncRegisterGlobal(
    name: Text,
    function: ClassicHandle,
    may_replace: i32,
) -> i32 {
    entry("TVMFuncRegisterGlobal", || {
        registry::insert(
            name.need("a name")?.as_bytes(),
            function.need("a function")?,
            may_replace != 0,
        )
    })
}

#[inline]
pub extern "C" fn TVMFuncGetGlobal(name: Text, out: Out<'_, Option<ClassicObject>>) -> i32 {
    produce("TVMFuncGetGlobal", out, || {
        Ok(registry::lookup(need(name.bytes(), "a name")?).map(ClassicObject::from_function))
    })
}

pub extern "C" fn TVMFuncListGlobalNames(
    count: Out<'_, i32>,
    out: Out<'_, *const *const c_char>,
) -> i32 {
    thread_local!(static LISTED: RefCell<(Vec<CString>, Vec<*const c_char>)> = RefCell::default());
    produce("TVMFuncListGlobalNames", out, || {
        let names: Vec<_> =
            registry::names().into_iter().filter_map(|name| CString::new(name).ok()).collect();
        let pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        need(count, "a place for the count")?.write(pointers.len() as i32);
        let first = pointers.as_ptr();
        let kept = LISTED.try_with(|listed| listed.replace((names, pointers)));
        ensure!(kept.is_ok(), RUNTIME, "this thread is exiting");
        Ok(first)
    })
}

pub extern "C" fn TVMFuncRemoveGlobal(name: Text) -> i32 {
    entry("TVMFuncRemoveGlobal", || name.need("a name").map(|name| _ = registry::remove(name)))
}

/// Returned bytes belong to their thread, so there is nothing to free.
pub extern "C" fn TVMByteArrayFree(_bytes: *mut ByteArray) -> i32 {
    0
}
