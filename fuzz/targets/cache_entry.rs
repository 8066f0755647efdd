//! Entries of the program cache. Their fields are read before the checksum is compared.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = packrt::device::cache::Entry::from_bytes(bytes);
});
