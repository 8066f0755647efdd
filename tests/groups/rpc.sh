# `packrt serve` on loopback, under both of TVM's clients, its tracker and its tuner.
use_opencl
use_vulkan
prefix=$(need_tvm)
PYTHONPATH=$(need_rpc_tools)
PACKRT_TEST_CLASSIC=$(need_classic_tvm)
cargo test -q --locked -p packrt-rpc --doc
cargo build -q --locked -p packrt-cli
export PYTHONPATH PACKRT_TEST_CLASSIC PACKRT_TEST_COMMAND=$CARGO_TARGET_DIR/debug/packrt PYTHONDONTWRITEBYTECODE=1
cd "$SCRATCH"
"$prefix/bin/python" -m pytest -q -p no:cacheprovider --timeout 300 --basetemp tests "$ROOT/crates/rpc/tests"
