# The Python binding: lints, types, and the installed wheel against NumPy, PyTorch, JAX, TVM and Ray.
. tests/python_packages.sh

cargo fmt --manifest-path ffi/python/Cargo.toml --check
cargo clippy --manifest-path ffi/python/Cargo.toml -- -D warnings
PYTHONPATH= MYPYPATH=ffi/python/python "$python" -m mypy --cache-dir target/mypy-python \
    ffi/python/python/packrt examples/python benches/python_calls.py

cd "$SCRATCH"
"$python" -m mypy.stubtest packrt
"$python" -m pytest -q --basetemp "$SCRATCH/tests" "$ROOT/ffi/python/tests" -k 'not vulkan'
# PoCL and lavapipe each bring their own LLVM, and a process in which both compile kernels crashes.
(use_vulkan && "$python" -m pytest -q --basetemp "$SCRATCH/tests" "$ROOT/ffi/python/tests/test_devices.py" -k vulkan)
