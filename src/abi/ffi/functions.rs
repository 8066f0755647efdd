//! Creating, calling and registering functions.

use std::ffi::c_void;

use super::{Finalizer, Resource};
use crate::abi::pointers::{Bytes, Handle, Out, entry, need, produce};
use crate::base::Result;
use crate::function::adapt::{self, Recipient};
use crate::function::{Callable, Function, SafeCall, call_safe, registry};
use crate::object::reflection::MethodInfo;
use crate::object::{Object, RawValue, Value, ValueRef, type_index as ty};

struct Callback {
    entry: SafeCall,
    resource: Resource,
}

/// # Safety
/// `object` is a function made from a `Callback`, and the rest follows [`SafeCall`].
unsafe extern "C" fn forward(
    object: *mut c_void,
    args: *const RawValue,
    count: i32,
    result: *mut RawValue,
) -> i32 {
    // SAFETY: this is the entry of `Callback` functions alone, and the caller's `object` keeps the
    // resource that the client paired with `entry`. The arguments follow `SafeCall` for both.
    unsafe {
        let Callback { entry, resource } = Function::body_at(object);
        entry(resource.pointer, args, count, result)
    }
}

impl Callable for Callback {
    const FROM_C: Option<SafeCall> = Some(forward);

    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        // SAFETY: the client made `entry` for this resource, which `self` keeps, and for any valid
        // arguments. `adapt::call` claims their tensors for the call.
        adapt::call(args, Recipient::Callback, |args| unsafe {
            call_safe(self.entry, self.resource.pointer, args)
        })
    }
}

pub extern "C" fn TVMFFIFunctionCreate(
    pointer: *mut c_void,
    call: Option<SafeCall>,
    finalizer: Finalizer,
    out: Out<'_, Object>,
) -> i32 {
    produce("TVMFFIFunctionCreate", out, || {
        let entry = need(call, "a C function")?;
        Ok(Function::from_callable(Callback { entry, resource: Resource { pointer, finalizer } })
            .into_object())
    })
}

/// # Safety
/// `args` holds `count` values, and `result` has room for one.
#[inline]
pub unsafe extern "C" fn TVMFFIFunctionCall(
    function: Handle,
    args: *const RawValue,
    count: i32,
    result: *mut RawValue,
) -> i32 {
    #[cold]
    #[inline(never)]
    extern "C" fn refuse(function: Handle) -> i32 {
        entry("TVMFFIFunctionCall", || {
            function.value().get::<Function>()?;
            need(None, "a place for the result")
        })
    }
    match function.object() {
        // SAFETY: the index shows a function, which starts with an entry that takes the object
        // itself. The handle keeps it alive, and the caller vouches for `args` and `result`.
        Some(object) if object.type_index() == ty::FUNCTION && !result.is_null() => unsafe {
            let (entry, this) = (object.cell::<SafeCall>().read(), object.as_ptr().cast());
            // A C callback then costs one indirect jump, not two.
            if std::ptr::fn_addr_eq(entry, forward as SafeCall) {
                return forward(this, args, count, result);
            }
            // Any other function does far more work, so it is the one to take a branch.
            #[cold]
            fn out_of_line() {}
            out_of_line();
            entry(this, args, count, result)
        },
        _ => refuse(function),
    }
}

#[inline]
pub extern "C" fn TVMFFIFunctionGetGlobal(name: Bytes, out: Out<'_, Option<Object>>) -> i32 {
    produce("TVMFFIFunctionGetGlobal", out, || {
        Ok(registry::lookup(name.need("a name")?).map(Function::into_object))
    })
}

pub extern "C" fn TVMFFIFunctionSetGlobal(name: Bytes, function: Handle, may_replace: i32) -> i32 {
    entry("TVMFFIFunctionSetGlobal", || {
        registry::insert(name.need("a name")?, function.value().get()?, may_replace != 0)
    })
}

pub extern "C" fn TVMFFIFunctionSetGlobalFromMethodInfo(
    info: Option<&MethodInfo>,
    may_replace: i32,
) -> i32 {
    entry("TVMFFIFunctionSetGlobalFromMethodInfo", || {
        let info = need(info, "a method")?;
        registry::insert_labelled(&info.labels, info.function().get()?, may_replace != 0)
    })
}
