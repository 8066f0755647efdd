# packrt-compile on all of ONNX's node tests, and on many random graphs; and GGUF files beside llama.cpp.
use_opencl
PACKRT_TEST_LLAMA_CPP=$(need_llama_cpp)/bin/python
export PACKRT_TEST_LLAMA_CPP
prefix=$(need_pytorch)
export PYO3_PYTHON=$prefix/bin/python PATH=$prefix/bin:$PATH PYTHONDONTWRITEBYTECODE=1
python -m pip --quiet install --no-build-isolation --no-deps --target "$SCRATCH" ./ffi/python ./compile
PYTHONPATH=$SCRATCH TVM_NUM_THREADS=1 python -m pytest -q --basetemp "$SCRATCH/tests" compile/tests -m deep
