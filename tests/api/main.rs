//! The library's behaviour, through its public API, on artifacts that TVM compiled.
#![cfg(target_os = "linux")]
#![allow(clippy::unit_arg, reason = "a task whose body is one statement reads best as `Ok(body)`")]

#[path = "../support/mod.rs"]
mod support;

mod builtins;
mod dlpack;
mod functions;
mod memory;
mod parallel;
mod tensors;
mod values;
mod weights;

#[cfg(target_arch = "aarch64")]
mod aarch64;

/// These load fixtures that were compiled for x86-64.
#[cfg(target_arch = "x86_64")]
mod compiled {
    mod cases;
    mod classic;
    mod damaged;
    mod graph;
    mod kernels;
    mod lifetimes;
    mod loader;
    mod relax;
}

/// The same cases in every run.
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
