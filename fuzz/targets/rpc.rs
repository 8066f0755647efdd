//! What an RPC client sends: its greeting, and lists of values in both dialects.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| packrt_rpc::parse(bytes));
