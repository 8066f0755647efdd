//! How a library's code finds the functions that it calls by name.

use std::ffi::c_void;
use std::mem;
use std::sync::{Arc, Weak};

use super::classic::ClassicObject;
use super::pointers::{Out, Text, produce};
use crate::base::{Result, error};
use crate::function::{Function, registry};
use crate::module::blob::Generation;
use crate::module::{Imports, Module};
use crate::object::{Object, ValueRef};

/// Tells a context from a module handle, which TVM accepts in its place.
const MARK: u64 = u64::from_be_bytes(*b"packrtcx");

/// The value of a library's context variable.
#[repr(C)]
pub(crate) struct LibraryContext {
    mark: u64,
    generation: Generation,
    imports: Weak<Imports>,
}

impl LibraryContext {
    /// It lasts as long as the code that holds it.
    pub(crate) fn leak(generation: Generation, library: &Module) -> &'static Self {
        Box::leak(Box::new(Self {
            mark: MARK,
            generation,
            imports: Arc::downgrade(library.import_table()),
        }))
    }
}

/// Null, a [`LibraryContext`], or a module handle of the function's own generation.
#[derive(Debug)]
#[repr(transparent)]
pub struct Scope(*mut c_void);

impl Scope {
    fn resolve(&self, generation: Generation) -> Result<(Generation, Option<Arc<Imports>>)> {
        let Some(pointer) = std::ptr::NonNull::new(self.0) else { return Ok((generation, None)) };
        // SAFETY: the type's meaning; all three start with eight initialised bytes.
        let module: Module = unsafe {
            if pointer.cast::<u64>().read() == MARK {
                let context = pointer.cast::<LibraryContext>().as_ref();
                return Ok((context.generation, context.imports.upgrade()));
            }
            match generation {
                Generation::Ffi => {
                    ValueRef::of_object(&Object::borrow_raw(pointer.cast())).get()?
                }
                Generation::Classic => {
                    ClassicObject::borrow_raw(pointer.cast()).to_value()?.get()?
                }
            }
        };
        Ok((generation, Some(module.import_table().clone())))
    }
}

/// A handle that the caller caches for good without owning it.
fn lend(scope: &Scope, generation: Generation, name: &str) -> Result<*mut c_void> {
    let (generation, imports) = scope.resolve(generation)?;
    let imported = imports.as_ref().map(|imports| imports.find(name)).transpose()?.flatten();
    // A global must outlive the module: code that the library registered may call it later.
    let owner = imports.filter(|_| imported.is_some());
    let function: Function = imported.or_else(|| registry::lookup(name.as_bytes())).ok_or_else(|| {
        error!(KEY, "the library calls `{name}`, which is neither in its imports nor a registered global function")
    })?;
    fn retain(owner: Option<Arc<Imports>>, handle: impl Send + Sync + 'static) {
        match owner {
            Some(imports) => imports.keep(handle),
            None => mem::forget(handle),
        }
    }
    Ok(match generation {
        Generation::Ffi => {
            let handle = function.object().as_ptr().cast();
            retain(owner, function);
            handle
        }
        Generation::Classic => {
            let boxed = ClassicObject::from_value(function.into())?;
            let handle = boxed.as_ptr().cast();
            retain(owner, boxed);
            handle
        }
    })
}

/// Classic libraries call this, and so do those of TVM 0.25; each gets its own kind of handle.
pub extern "C" fn TVMBackendGetFuncFromEnv(
    scope: Scope,
    name: Text,
    out: Out<'_, *mut c_void>,
) -> i32 {
    produce("TVMBackendGetFuncFromEnv", out, || {
        lend(&scope, Generation::Classic, name.need("a name")?)
    })
}

pub extern "C" fn TVMFFIEnvModLookupFromImports(
    scope: Scope,
    name: Text,
    out: Out<'_, *mut c_void>,
) -> i32 {
    produce("TVMFFIEnvModLookupFromImports", out, || {
        lend(&scope, Generation::Ffi, name.need("a name")?)
    })
}
