# The OpenCL back end: on PoCL, and under Oclgrind, any message from which is a failure.
need_apt ocl-icd-libopencl1 pocl-opencl-icd oclgrind >/dev/null
# Debian's PoCL has no unified shared memory.
newer_pocl=$(need_newer_pocl)
tools/export/real-models "$PACKRT_TOOLS/models" minilm minilm-opencl

cargo test --locked --no-run --quiet
export PACKRT_TEST_COMMAND=$CARGO_TARGET_DIR/debug/packrt PACKRT_TEST_MODELS=$PACKRT_TOOLS/models
export PACKRT_CACHE_DIR='' PACKRT_CACHE_REDIS='' POCL_CACHE_DIR=$PACKRT_TOOLS/pocl-kernels
export OCL_ICD_VENDORS=/etc/OpenCL/vendors/pocl.icd

PACKRT_TEST_DEVICES=opencl:0,cpu cargo test --locked --test devices -- conformance exported c_api
cargo test --locked --test opencl -- --skip usm --skip control
OCL_ICD_VENDORS=$newer_pocl/etc/OpenCL/vendors/pocl.icd cargo test --locked --test opencl interop
cargo run --locked --example opencl_kernel
[[ $(cargo run -q --locked --example gpu_model | tr -cd , | wc -c) == 39 ]]

# Oclgrind exits with 0 whatever it finds, has no SVM, and is not thread-safe.
export OCL_ICD_VENDORS=/usr/lib/oclgrind/liboclgrind-rt-icd.so RUST_TEST_THREADS=1
export OCLGRIND_CHECK_API=1 OCLGRIND_DATA_RACES=1 OCLGRIND_LOG=$SCRATCH/oclgrind.log
under_oclgrind() {
    rm -f "$OCLGRIND_LOG"
    PACKRT_TEST_DEVICES=opencl:0 cargo test --locked "$@" 2>&1 | tee "$SCRATCH/output" || exit
    # Errors in the use of the API go to stderr.
    ! grep -e 'Oclgrind - ' "$SCRATCH/output" && ! grep . "$OCLGRIND_LOG"
}
under_oclgrind --test devices -- conformance exported c_api --skip ::threads_
under_oclgrind --test opencl programs
if under_oclgrind --test opencl control >/dev/null; then
    echo "Oclgrind missed a data race, so its silence proves nothing" >&2
    exit 1
fi
