# The library builds with no optional feature, with each one alone, and for the fuzzers.
for feature in '' aot cblas classic-relax cuda metal ndarray npz opencl redis relay-vm rocm vulkan; do
    cargo check --locked -p packrt --no-default-features --features "$feature"
done
cargo clippy --locked -p packrt-llm --no-default-features -- -D warnings
RUSTFLAGS='--cfg fuzzing' CARGO_TARGET_DIR=$CARGO_TARGET_DIR/fuzzing cargo check -q --manifest-path fuzz/Cargo.toml
