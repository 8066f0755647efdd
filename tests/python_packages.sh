# shellcheck shell=bash
# Installs both Python packages, and the drivers and doubles that their tests use. Groups source it.
use_opencl
use_qemu
use_program llvm-objdump llvm-tools=19
tools/export/real-models "$PACKRT_TOOLS/models" minilm

prefix=$(need_pytorch)
python=$prefix/bin/python
pip=("$python" -m pip --quiet --disable-pip-version-check)
export PIP_ROOT_USER_ACTION=ignore PYO3_PYTHON=$python PYTHONDONTWRITEBYTECODE=1

cargo build --locked --example tutorial --bin packrt

# install_wheel FOLDER [OPTION OF MATURIN...]   The optimised wheel, as `pip install` builds it.
install_wheel() {
    PATH=$prefix/bin:$PATH MATURIN_PEP517_ARGS="--locked ${*:2}" \
        "${pip[@]}" wheel --no-build-isolation --wheel-dir "$1-wheel" "$ROOT/ffi/python"
    "${pip[@]}" install --no-index --target "$1" "$1"-wheel/packrt-*.whl
}
install_wheel "$SCRATCH/site"
"${pip[@]}" install --no-build-isolation --no-deps --target "$SCRATCH/compiler" ./compile

nvidia=$(need_venv nvrtc "$PACKRT_SETUP/requirements/nvrtc.txt")
export PACKRT_CUDA_DOUBLE=$SCRATCH/libcuda.so.1 PACKRT_CACHE_DIR=$SCRATCH/cache
gcc -shared -fPIC -Wl,-Bsymbolic -isystem "$nvidia"/lib/python3*/site-packages/nvidia/cu13/include \
    tests/crates/doubles/driver/{core,memory,streams,modules,cuda}.c -o "$PACKRT_CUDA_DOUBLE"
export PACKRT_NVIDIA PACKRT_NVRTC_SPY=$SCRATCH/spy.so
PACKRT_NVIDIA=$(echo "$nvidia"/lib/python3*/site-packages/nvidia)
gcc -shared -fPIC -isystem "$PACKRT_NVIDIA/cuda_nvrtc/include" tests/crates/doubles/driver/spy.c \
    -Wl,--no-as-needed "$PACKRT_NVIDIA/cuda_nvrtc/lib/libnvrtc.so.12" -o "$PACKRT_NVRTC_SPY"
hip=$(need_debs hip-5 libamdhip64-{dev,5} libhiprtc-builtins5 rocm-device-libs)/usr
export PACKRT_HIP_FOLDER=$hip/lib/x86_64-linux-gnu PACKRT_HIP_DOUBLE=$SCRATCH/hip.so PACKRT_HIPRTC_SPY=$SCRATCH/hip-spy.so
for_hip() { gcc -shared -fPIC -Wl,-Bsymbolic -D__HIP_PLATFORM_AMD__ -isystem "$hip/include" "$@"; }
for_hip tests/crates/doubles/driver/{core,memory,streams,modules,hip}.c -o "$PACKRT_HIP_DOUBLE"
for_hip tests/crates/doubles/driver/spy.c -Wl,--no-as-needed "$PACKRT_HIP_FOLDER/libamdhip64.so.5" -o "$PACKRT_HIPRTC_SPY"
PACKRT_OCLGRIND=$(need_debs oclgrind oclgrind liboclgrind-21.10)/usr/lib
export PACKRT_OCLGRIND

. tests/rust/libraries/provide.sh

export PYTHONPATH=$SCRATCH/site:$SCRATCH/compiler PATH=$SCRATCH/compiler/bin:$PATH
export PACKRT_MODELS=$PACKRT_TOOLS/models
export PACKRT_TUTORIAL=$CARGO_TARGET_DIR/debug/examples/tutorial PACKRT_TEST_COMMAND=$CARGO_TARGET_DIR/debug/packrt
