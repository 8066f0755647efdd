# Other targets: lints for macOS and Windows, and the CPU's tests on aarch64 Linux under qemu.
. tests/python_packages.sh
use_std_source
cargo clippy --locked -Zbuild-std --workspace --exclude={packrt-benches,packrt-doubles,interleavings} \
    --lib --bins --test api --test devices \
    --target aarch64-apple-darwin --target x86_64-pc-windows-msvc -- -D warnings

use_aarch64
use_qemu
export PACKRT_TEST_RUNNER="qemu-aarch64 -L $AARCH64_ROOT"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$PACKRT_TEST_RUNNER
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
CC=aarch64-linux-gnu-gcc HOST_CC=cc \
    cargo test --locked --quiet -Zbuild-std --target aarch64-unknown-linux-gnu -p packrt \
    --no-default-features --no-fail-fast --lib --test api --test devices

reads_the_digits cargo run --locked --quiet -Zbuild-std --target aarch64-unknown-linux-gnu \
    --no-default-features --example quickstart
cargo build --locked --quiet -Zbuild-std --target aarch64-unknown-linux-gnu -p packrt-cli
# shellcheck disable=SC2086
"$python" compile/tests/on_arm.py \
    $PACKRT_TEST_RUNNER "$CARGO_TARGET_DIR/aarch64-unknown-linux-gnu/debug/packrt"

PACKRT_TEST_COMMAND="$PACKRT_TEST_RUNNER $CARGO_TARGET_DIR/aarch64-unknown-linux-gnu/debug/packrt" \
    PACKRT_TEST_ARCHITECTURE=_aarch64 CC=aarch64-linux-gnu-gcc PYTHONPATH=$(need_rpc_tools) \
    "$(need_tvm)/bin/python" -m pytest -q -p no:cacheprovider --timeout 300 crates/rpc/tests -k any_architecture
