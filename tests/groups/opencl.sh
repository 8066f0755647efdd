# The OpenCL back end: on PoCL, and under Oclgrind, any message from which is a failure.
use_opencl
oclgrind=$(need_debs oclgrind oclgrind liboclgrind-21.10)/usr/lib
newer_pocl=$(need_newer_pocl)
tools/export/real-models "$PACKRT_TOOLS/models" minilm minilm-opencl

cargo test --locked --no-run --quiet
export PACKRT_TEST_COMMAND=$CARGO_TARGET_DIR/debug/packrt PACKRT_TEST_MODELS=$PACKRT_TOOLS/models

PACKRT_TEST_DEVICES=opencl:0,cpu filtered cargo test --locked --test devices -- conformance exported c_api
filtered cargo test --locked --test opencl -- --skip usm --skip control
OCL_ICD_VENDORS=$newer_pocl/etc/OpenCL/vendors/pocl.icd filtered cargo test --locked --test opencl -- interop
cargo run --locked --example opencl_kernel
cargo run -q --locked --example gpu_model | "$(need_tvm)/bin/python" -c '
import json, sys, numpy
numpy.testing.assert_allclose(json.load(sys.stdin), numpy.load("tests/fixtures/gpu/data/mlp.out.npy").ravel(), atol=1e-4)'

# Oclgrind exits with 0 whatever it finds, has no SVM, and is not thread-safe.
export OCL_ICD_VENDORS=$oclgrind/oclgrind/liboclgrind-rt-icd.so RUST_TEST_THREADS=1
LD_LIBRARY_PATH+=:$oclgrind/oclgrind:$oclgrind:$oclgrind/x86_64-linux-gnu
export OCLGRIND_CHECK_API=1 OCLGRIND_DATA_RACES=1 OCLGRIND_LOG=$SCRATCH/oclgrind.log
under_oclgrind() {
    rm -f "$OCLGRIND_LOG"
    PACKRT_TEST_DEVICES=opencl:0 filtered cargo test --locked "$@" 2>&1 | tee "$SCRATCH/output" || exit
    # Errors in the use of the API go to stderr.
    ! grep -e 'Oclgrind - ' "$SCRATCH/output" && ! grep . "$OCLGRIND_LOG"
}
under_oclgrind --test devices -- conformance exported c_api --skip ::threads_
under_oclgrind --test opencl -- programs
if under_oclgrind --test opencl -- control >/dev/null; then
    echo "Oclgrind missed a data race, so its silence proves nothing" >&2
    exit 1
fi
