//! Libraries of the tvm-ffi ecosystem, from Rust. `tests/groups/ecosystem.sh` provides them.

mod classes;
mod containers;
mod rust_kernels;

use std::collections::BTreeMap;
use std::sync::Mutex;

use packrt::{Error, Module};

/// The library that the variable `PACKRT_TEST_{name}` points to, loaded once.
fn library(name: &'static str) -> Module {
    static LOADED: Mutex<BTreeMap<&str, Module>> = Mutex::new(BTreeMap::new());
    let path = std::env::var(format!("PACKRT_TEST_{name}")).expect("run `tests/run ecosystem`");
    // SAFETY: the group built or installed it, and no test shares its objects between threads.
    LOADED
        .lock()
        .unwrap()
        .entry(name)
        .or_insert_with(|| unsafe { Module::load(path) }.unwrap())
        .clone()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, kind: &str, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind().name() == kind && error.message().contains(words), "{error}");
}
