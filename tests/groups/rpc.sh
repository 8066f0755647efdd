# `packrt serve` on loopback, under both of TVM's clients, its tracker and its tuner.
need_apt gcc util-linux ocl-icd-libopencl1 pocl-opencl-icd libvulkan1 mesa-vulkan-drivers >/dev/null
prefix=$(need_tvm)
PYTHONPATH=$(need_rpc_tools)
PACKRT_TEST_CLASSIC=$(need_classic_tvm)
cargo build -q --locked -p packrt-cli
export PYTHONPATH PACKRT_TEST_CLASSIC PACKRT_TEST_COMMAND=$CARGO_TARGET_DIR/debug/packrt PYTHONDONTWRITEBYTECODE=1
export OCL_ICD_VENDORS=/etc/OpenCL/vendors/pocl.icd POCL_CACHE_DIR=$PACKRT_TOOLS/pocl-kernels
cd "$SCRATCH"
"$prefix/bin/python" -m pytest -q -p no:cacheprovider --timeout 300 --basetemp tests "$ROOT/crates/rpc/tests"
