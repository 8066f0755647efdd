//! The demands that are read from SPIR-V before a driver sees it.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = packrt::fuzzing::check_shader(bytes);
});
