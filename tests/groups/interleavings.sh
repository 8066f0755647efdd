# Model checking of the launch protocol and the storage state.
rustfmt --check --edition 2024 tests/interleavings/src/lib.rs
cargo test --locked --manifest-path tests/interleavings/Cargo.toml
