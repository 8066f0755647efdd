# Builds or installs the libraries that the Rust and the Python tests load, and exports their paths.
ffi_package=$(echo "$(need_tvm)"/lib/python3*/site-packages/tvm_ffi)
cargo build -q --locked -p example-kernels -p packrt-export --lib --example probes
export PACKRT_TEST_KERNELS=$CARGO_TARGET_DIR/debug/libexample_kernels.so
export PACKRT_TEST_PROBES=$CARGO_TARGET_DIR/debug/examples/libprobes.so
export PACKRT_TEST_FFI_CLASSES=$ffi_package/lib/libtvm_ffi_testing.so
PACKRT_TEST_XGRAMMAR=$(need_xgrammar)/xgrammar/libxgrammar_bindings.so
export PACKRT_TEST_XGRAMMAR PACKRT_TEST_CONTAINERS=$SCRATCH/containers.so
c++ -std=c++17 -shared -fPIC -I"$ffi_package/include" tests/rust/libraries/containers.cc -o "$PACKRT_TEST_CONTAINERS"
