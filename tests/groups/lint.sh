# Formatting, lints and documentation, for Rust and Python.
cargo fmt --all --check
cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
RUSTDOCFLAGS='-D warnings' cargo doc --locked --no-deps --all-features -p packrt

lint=$(need_lint)
"$lint/bin/ruff" check .
"$lint/bin/ruff" format --check .
# The folders have modules of the same names, so each is checked by itself.
for folder in tools/export/*/; do
    "$lint/bin/mypy" "$folder"
done
