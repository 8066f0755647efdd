# Formatting, lints and documentation, for Rust and Python.
cargo fmt --all --check
cargo clippy --locked --workspace --all-targets --all-features \
    --test opencl --test vulkan --test redis --test real_models -- -D warnings
rustfmt --check --edition 2024 benches/*.rs benches/src/*.rs benches/src/bin/*.rs fuzz/targets/*.rs
cargo clippy --manifest-path benches/Cargo.toml --all-targets -- -D warnings
RUSTDOCFLAGS='-D warnings' cargo doc --locked --no-deps --all-features -p packrt

lint=$(need_lint)
"$lint/bin/ruff" check .
"$lint/bin/ruff" format --check .
# The folders have modules of the same names, so each is checked by itself.
for folder in tools/export/*/ benches; do
    "$lint/bin/mypy" "$folder"
done
