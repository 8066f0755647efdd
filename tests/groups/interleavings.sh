# Model checking of the launch protocol, the storage state and the workspace stack.
rustfmt --check --edition 2024 tests/crates/interleavings/src/lib.rs
cargo test --locked --manifest-path tests/crates/interleavings/Cargo.toml
