# What plain `cargo test` runs: it needs only Rust and a C compiler.
cargo test --locked
