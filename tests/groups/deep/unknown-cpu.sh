# The tools that generate code, on an emulated processor with AVX2 whose family no LLVM knows.
use_opencl
use_qemu
cargo build -q --locked --bin packrt
export POCL_CACHE_DIR=$SCRATCH MESA_SHADER_CACHE_DIR=$SCRATCH
python=$(need_tvm)/bin/python
unknown=(qemu-x86_64 -cpu EPYC-Rome,family=29,model=2)

runs_on() {
    local fixtures=tests/fixtures/gpu
    "${unknown[@]}" "$CARGO_TARGET_DIR/debug/packrt" run "$fixtures/$1/mlp.so" "$fixtures/data/mlp.in0.npy" --device "$1" \
        --out "$SCRATCH/results"
    "$python" -c 'import sys, numpy; numpy.testing.assert_allclose(*map(numpy.load, sys.argv[1:]), atol=1e-4)' \
        "$SCRATCH/results/0.npy" "$fixtures/data/mlp.out.npy"
}
runs_on opencl
OCL_ICD_VENDORS=$(need_newer_pocl)/etc/OpenCL/vendors/pocl.icd runs_on opencl
(use_vulkan && runs_on vulkan)

PYTHONPATH=compile "${unknown[@]}" "$python" -B -c '
from packrt_compile.targets import choice
assert choice.this_machine().name == "x86-64-v3"'
