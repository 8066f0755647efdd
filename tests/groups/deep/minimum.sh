# The oldest Rust that each package promises to build with.

# check_on_minimum MANIFEST CARGO_OPTION...
check_on_minimum() {
    local minimum toolchain
    minimum=$(sed -n 's/^rust-version = "\(.*\)".*/\1/p' "$1")
    toolchain=$(need_conda "rust-$minimum" --no-deps "rust=$minimum" "rust-std-x86_64-unknown-linux-gnu=$minimum")
    PATH=$toolchain/bin:$PATH CARGO_TARGET_DIR=$CARGO_TARGET_DIR/minimum cargo check -q --locked "${@:2}"
}
check_on_minimum Cargo.toml -p packrt -p packrt-export -p packrt-rpc --all-features
check_on_minimum Cargo.toml -p packrt-llm -p packrt-c --no-default-features
check_on_minimum cli/Cargo.toml -p packrt-cli -p packrt-c
PYO3_PYTHON=$(need_python)/bin/python check_on_minimum ffi/python/Cargo.toml --manifest-path ffi/python/Cargo.toml
