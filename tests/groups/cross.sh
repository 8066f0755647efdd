# Other targets: lints for macOS and Windows, and the CPU's tests on aarch64 Linux under qemu.
# The standard library is built from its source, which is a far smaller download than a toolchain.
version=$(rustc --version | cut -d ' ' -f 2)
source=$(rustc --print sysroot)
[[ -d $source/lib/rustlib/src ]] || source=$(need_conda rust-src --no-deps "rust-src=$version")
export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$source/lib/rustlib/src/rust/library
export CARGO_TARGET_DIR=$CARGO_TARGET_DIR/cross

# A dependency of the command has C in it. Linting links nothing, so empty archives will do.
cat >"$SCRATCH/empty-ar" <<'SCRIPT'
#!/bin/sh
for word; do case $word in *.a | *.lib) touch "${word#-out:}" ;; esac; done
SCRIPT
chmod +x "$SCRATCH/empty-ar"
PATH=$PATH:$SCRATCH TARGET_CC=true TARGET_AR=empty-ar \
    cargo clippy --locked -Zbuild-std --workspace --lib --bins --test api --test devices \
    --target aarch64-apple-darwin --target x86_64-pc-windows-msvc -- -D warnings

need_apt qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross >/dev/null
export PACKRT_TEST_RUNNER='qemu-aarch64 -L /usr/aarch64-linux-gnu'
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$PACKRT_TEST_RUNNER
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
CC=aarch64-linux-gnu-gcc HOST_CC=cc \
    cargo test --locked --quiet -Zbuild-std --target aarch64-unknown-linux-gnu -p packrt \
    --no-default-features --no-fail-fast --lib --test api --test devices
