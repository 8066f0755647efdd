//! The program cache: entries, whose fields are read before the checksum.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = packrt::device::cache::Entry::from_bytes(bytes);
});
