# packrt-compile on all of ONNX's node tests, and on many random graphs; and GGUF files beside llama.cpp.
. tests/python_packages.sh
PACKRT_TEST_LLAMA_CPP=$(need_llama_cpp)/bin/python
export PACKRT_TEST_LLAMA_CPP
cd "$SCRATCH"
TVM_NUM_THREADS=1 "$python" -m pytest -q -n 2 --dist worksteal --basetemp "$SCRATCH/tests" "$ROOT/compile/tests" -m deep
