//! The process-wide table of functions by name, shared with kernels, C and Python.
//!
//! ```
//! packrt::register("docs.add", |a: i64, b: i64| a + b)?;
//! assert_eq!(packrt::registry::get("docs.add")?.call::<i64>((2, 3))?, 5);
//! assert!(packrt::registry::remove("docs.add"));
//! # Ok::<(), packrt::Error>(())
//! ```

use std::cell::Cell;

use super::{Function, IntoFunction};
use crate::base::{FastMap, Lock, Result, error, fail};
use crate::builtins;

/// Who added an entry, which decides who may see and replace it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Program,
    BuiltIn,
    /// A library's constructor.
    Library,
    /// A built-in that loads code or follows raw handles, so safe Rust must not reach it.
    Unsafe,
}

/// A function as models and libraries find it.
pub(crate) enum Callee {
    /// It owns nothing, so it may be kept for good.
    BuiltIn(Function),
    Registered(Function),
}

/// These are handed a running model's address, which no program's function may see. So models and
/// libraries always get the built-in ones.
pub(crate) const GIVEN_THE_MODEL: [&str; 3] =
    ["vm.builtin.alloc_storage", "vm.builtin.alloc_shape_heap", "vm.builtin.invoke_closure"];

type Table = FastMap<Box<[u8]>, (Function, Origin)>;

thread_local!(static LOADING: Cell<bool> = const { Cell::new(false) });

/// Runs `access` under the lock. It must hand back, not drop, any function that it takes out.
#[inline]
fn with_table<T>(access: impl FnOnce(&mut Table) -> T) -> T {
    static TABLE: Lock<Option<Table>> = Lock::new(None);
    let mut table = TABLE.lock();
    access(table.get_or_insert_with(initial_table))
}

#[cold]
fn initial_table() -> Table {
    builtins::functions()
        .map(|(name, function, origin)| (name.as_bytes().into(), (function, origin)))
        .collect()
}

/// Adds a function under a new name.
///
/// # Errors
/// If the name is taken. The earlier function stays.
pub fn register<Marker>(name: &str, function: impl IntoFunction<Marker>) -> Result<()> {
    insert(name.as_bytes(), function.into_function(name), false)
}

/// Adds a function, replacing any of that name. Handles to the old one still call the old one.
///
/// Models keep using the built-in `vm.builtin.alloc_storage`, `alloc_shape_heap` and `invoke_closure`.
pub fn replace<Marker>(name: &str, function: impl IntoFunction<Marker>) {
    let entry = (function.into_function(name), Origin::Program);
    drop(with_table(|table| table.insert(name.as_bytes().into(), entry)));
}

pub(crate) fn insert(name: &[u8], function: Function, may_replace: bool) -> Result<()> {
    let loading = LOADING.get();
    let entry = (function, if loading { Origin::Library } else { Origin::Program });
    let outcome = with_table(|table| match table.get(name) {
        // Loading a library again, or its next version, runs the same registrations again.
        Some((_, origin)) if !(may_replace || loading && *origin == Origin::Library) => Err(entry),
        _ => Ok(table.insert(name.into(), entry)),
    });
    let name = String::from_utf8_lossy(name);
    match outcome {
        Ok(_) => {}
        // An error in a C++ constructor would end the process.
        Err(_) if loading => {
            tracing::warn!("a library's `{name}` is ignored, as the name is taken")
        }
        Err(_) => fail!(VALUE, "the global function `{name}` is already registered"),
    }
    Ok(())
}

/// Runs `load`, treating what it registers as a library's.
pub(crate) fn while_loading<T>(load: impl FnOnce() -> T) -> T {
    let outer = LOADING.replace(true);
    let result = load();
    LOADING.set(outer);
    result
}

/// The function called `name`.
///
/// # Errors
/// If there is none, or it is one of the built-ins that need [`get_unchecked`].
pub fn get(name: &str) -> Result<Function> {
    match entry(name.as_bytes()) {
        Some((_, Origin::Unsafe)) => {
            fail!(KEY, "the global function `{name}` is for native callers only")
        }
        Some((function, _)) => Ok(function),
        None => Err(missing(name)),
    }
}

/// Like [`get`], and also finds the built-ins that load code or follow raw handles.
///
/// # Safety
/// Calls to the result pass only trusted libraries and valid handles.
///
/// # Errors
/// If there is no such function.
pub unsafe fn get_unchecked(name: &str) -> Result<Function> {
    lookup(name.as_bytes()).ok_or_else(|| missing(name))
}

fn missing(name: &str) -> crate::Error {
    error!(KEY, "no global function is called `{name}`")
}

#[inline]
fn entry(name: &[u8]) -> Option<(Function, Origin)> {
    with_table(|table| table.get(name).cloned())
}

/// Any function, for a native caller.
#[inline]
pub(crate) fn lookup(name: &[u8]) -> Option<Function> {
    entry(name).map(|(function, _)| function)
}

/// The function that a model or a library calls by `name`.
pub(crate) fn callee(name: &str) -> Option<Callee> {
    static FIXED: Lock<Vec<(&str, Function, Origin)>> = Lock::new(Vec::new());
    if GIVEN_THE_MODEL.contains(&name) {
        let mut fixed = FIXED.lock();
        if fixed.is_empty() {
            fixed.extend(builtins::functions().filter(|(name, ..)| GIVEN_THE_MODEL.contains(name)));
        }
        let found = fixed.iter().find(|(other, ..)| *other == name);
        return found.map(|(_, function, _)| Callee::BuiltIn(function.clone()));
    }
    entry(name.as_bytes()).map(|(function, origin)| match origin {
        Origin::BuiltIn | Origin::Unsafe => Callee::BuiltIn(function),
        Origin::Program | Origin::Library => Callee::Registered(function),
    })
}

impl Callee {
    pub(crate) fn into_function(self) -> Function {
        let (Self::BuiltIn(function) | Self::Registered(function)) = self;
        function
    }
}

/// Removes a function, and tells whether it was there. Handles to it stay valid.
pub fn remove(name: &str) -> bool {
    with_table(|table| table.remove(name.as_bytes())).is_some()
}

/// Every name, in order.
pub fn names() -> Vec<String> {
    let mut names: Vec<_> = with_table(|table| {
        table.keys().map(|name| String::from_utf8_lossy(name).into_owned()).collect()
    });
    names.sort_unstable();
    names
}
