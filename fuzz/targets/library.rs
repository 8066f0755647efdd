//! ELF tables, and the strings that are read from generated code.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = packrt::fuzzing::parse_library(bytes);
});
