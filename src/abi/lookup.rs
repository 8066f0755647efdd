//! How a library's code finds the functions that it calls by name.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Weak};

use super::classic::ClassicObject;
use super::pointers::{Out, Text, produce};
use crate::base::{Lock, Result, error, forever, locked};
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
        forever(Box::new(Self {
            mark: MARK,
            generation,
            imports: Arc::downgrade(library.import_table()),
        }))
    }
}

/// Null, a library's context, or a module handle of the function's own generation.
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

/// The handle that one generation's code knows a function by.
enum Lent {
    Ffi(Function),
    Classic(ClassicObject),
}

impl Lent {
    fn new(generation: Generation, function: Function) -> Result<Self> {
        match generation {
            Generation::Ffi => Ok(Self::Ffi(function)),
            Generation::Classic => ClassicObject::from_value(function.into()).map(Self::Classic),
        }
    }

    fn handle(&self) -> *mut c_void {
        match self {
            Self::Ffi(function) => function.object().as_ptr().cast(),
            Self::Classic(boxed) => boxed.as_ptr().cast(),
        }
    }
}

/// A handle that the caller may cache without owning it. Asking again lends the same one.
fn lend(scope: &Scope, generation: Generation, name: &str) -> Result<*mut c_void> {
    /// By address. These outlive every module, as code that a library registered may call them.
    static GLOBALS: Lock<BTreeMap<(Generation, usize), Lent>> = Lock::new(BTreeMap::new());

    let (generation, imports) = scope.resolve(generation)?;
    if let Some(imports) = imports
        && let Some(function) = imports.find(name)?
    {
        let mut lent = locked(&imports.lent);
        let fresh = Lent::new(generation, function)?;
        let keep = || (fresh.handle().expose_provenance(), Box::new(fresh) as _);
        let (handle, _) = lent.entry((generation, name.to_owned())).or_insert_with(keep);
        return Ok(std::ptr::with_exposed_provenance_mut(*handle));
    }
    let function = registry::lookup(name.as_bytes()).ok_or_else(|| {
        error!(KEY, "the library calls `{name}`, which is neither in its imports nor a registered global function")
    })?;
    let key = (generation, function.object().as_ptr().addr());
    // If the table has the function already, this is not its last reference.
    let fresh = Lent::new(generation, function)?;
    Ok(GLOBALS.lock().entry(key).or_insert(fresh).handle())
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
