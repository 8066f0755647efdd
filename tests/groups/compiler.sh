# The installed packrt-compile, against ONNX Runtime, PyTorch, Transformers and TVM.
. tests/python_packages.sh

cd "$SCRATCH"
compiler_tests() { "$python" -m pytest -q --basetemp "$SCRATCH/tests" "$ROOT/compile/tests" "$@"; }
(use_vulkan && PACKRT_TEST_GPU=vulkan compiler_tests -m 'not deep' -k 'vulkan and (text_encoder or test_gpu_kernels)')
# PoCL takes minutes to build the other OpenCL kernels, so the group `compiler-opencl` has those.
quick='not opencl or text_encoder or random_operations or test_arithmetic or test_gpu_kernels'
compiler_tests -n 2 --dist worksteal --durations 40 -m 'not newer_pocl and not deep' -k "$quick"
