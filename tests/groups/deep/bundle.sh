# The bundle for real GPUs builds, and passes on PoCL. Its abi3 wheel passes the binding's tests.
use_opencl
tests/gpu --pack "$SCRATCH/bundle"
export PACKRT_MODELS=$PACKRT_TOOLS/models
tools/export/real-models "$PACKRT_MODELS" minilm
python=$(need_pytorch)/bin/python
newer_pocl=$(need_newer_pocl)
cd "$SCRATCH"
OCL_ICD_VENDORS=$newer_pocl/etc/OpenCL/vendors/pocl.icd bundle/gpu opencl:0
tar -xzf bundle/contents.tar.gz
(($(stat -c %s packrt-*.whl) < 5000000))
"$python" -m zipfile -e packrt-*-abi3-*.whl site
PYTHONPATH=site PYTHONDONTWRITEBYTECODE=1 "$python" -m pytest -q --basetemp tests \
    "$ROOT"/ffi/python/tests/test_{calls,callbacks,exchange,lifetimes}.py
