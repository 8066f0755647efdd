//! The library's behaviour, through its public API, on artifacts that TVM compiled.
#![allow(clippy::unit_arg, reason = "a task whose body is one statement reads best as `Ok(body)`")]

#[path = "../support/mod.rs"]
mod support;

mod builtins;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod caps;
mod dlpack;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod forking;
mod functions;
mod memory;
#[cfg(target_os = "linux")]
mod parallel;
mod streams;
mod tensors;
mod values;
#[cfg(unix)]
mod weight_sources;
#[cfg(unix)]
mod weights;

#[cfg(all(target_os = "linux", target_arch = "aarch64"))]
mod aarch64;

/// These load fixtures that were compiled for x86-64. The group `windows` compiles its own.
#[cfg(any(all(target_os = "linux", target_arch = "x86_64"), wine))]
mod compiled {
    mod binding;
    #[cfg(unix)]
    mod blobs;
    #[cfg(unix)]
    mod callees;
    mod cancelling;
    mod cases;
    #[cfg(unix)]
    mod classic;
    #[cfg(unix)]
    mod copies;
    #[cfg(unix)]
    mod damaged;
    mod described;
    #[cfg(unix)]
    mod extending;
    #[cfg(unix)]
    mod footprint;
    mod graph;
    mod kernels;
    #[cfg(unix)]
    mod lifetimes;
    #[cfg(unix)]
    mod limits;
    #[cfg(unix)]
    mod loader;
    #[cfg(unix)]
    mod read_only;
    mod relax;
    mod sealed;
    mod serving;
    mod turns;
    #[cfg(wine)]
    mod windows;
}

/// The same cases in every run.
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
