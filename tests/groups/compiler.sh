# The installed packrt-compile, against ONNX Runtime, PyTorch, Transformers and TVM.
. tests/python_packages.sh

cd "$SCRATCH"
compiler_tests() { "$python" -m pytest -q --basetemp "$SCRATCH/compiled-$BASHPID" "$ROOT/compile/tests" "$@"; }
(use_vulkan && PACKRT_TEST_GPU=vulkan compiler_tests -m 'not deep' -k 'vulkan and (text_encoder or test_gpu_kernels)')
# PoCL takes minutes to build the other OpenCL kernels, so the group `compiler-opencl` has those.
quick='not opencl or text_encoder or random_operations or test_arithmetic or test_gpu_kernels'
# Compiling uses one core, so the tests run in two halves.
half='test_language or test_kv or test_chat or test_hugging or test_gpu or test_pytorch'
compiler_tests -m 'not newer_pocl and not deep' -k "($quick) and ($half)" &
compiler_tests -m 'not newer_pocl and not deep' -k "($quick) and not ($half)" || { wait; exit 1; }
wait $!
