//! The library's behaviour, through its public API, on artifacts that TVM compiled.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod cases;
