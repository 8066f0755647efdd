# shellcheck shell=bash
# Installs development tools on demand, and without root. Source this file from bash, then:
#
#     tvm=$(need_tvm)
#     "$tvm/bin/python" script.py
#
# Each need_* function prints the tool's prefix on stdout, sends everything else to stderr and
# returns non-zero on failure. It does nothing if its inputs are the same as last time.
# Each use_* function also sets the variables through which programs find the tool.
#
# Errors are passed on by hand, because bash ignores `set -e` inside $(...).

PACKRT_TOOLS=${PACKRT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/packrt-dev}
PACKRT_SETUP=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# shellcheck source=tools/setup/sources.sh
. "$PACKRT_SETUP/sources.sh"
# shellcheck source=tools/setup/windows.sh
. "$PACKRT_SETUP/windows.sh"

# compiler_source   Prints all of packrt-compile, for what must be made again when that changes.
compiler_source() {
    find "$PACKRT_SETUP/../../compile/packrt_compile" -type f ! -name '*.pyc' -print0 | sort -z | xargs -0 cat
}

# need_xgrammar   Only its native library is used, so it gets none of its dependencies.
need_xgrammar() {
    _cached xgrammar 0.2.9 _install_beside_tvm --no-deps xgrammar==0.2.9
}

# need_openvino   A folder for PYTHONPATH. Its one other dependency would report on its use.
need_openvino() {
    _cached openvino 2026.5.1 _install_beside_tvm --no-deps openvino==2026.5.1
}

# need_rpc_tools   A folder for PYTHONPATH, with what TVM's tracker and tuner need, and pytest.
need_rpc_tools() {
    local list=$PACKRT_SETUP/requirements/rpc.txt
    _cached rpc-tools "$(<"$list")" _install_beside_tvm -r "$list"
}

_install_beside_tvm() {
    local tvm
    tvm=$(need_tvm) || return
    _install_with_pip "$1" "$tvm/bin/python" "${@:2}"
}

# need_tvm [VERSION]   Apache TVM's compiler: 0.27 (the default), 0.26 or 0.25.
# shellcheck disable=SC2120
need_tvm() {
    need_venv "tvm-${1:-0.27}" "$PACKRT_SETUP/requirements/tvm-${1:-0.27}.txt"
}

# need_pytorch   PyTorch, TVM and all else that the Python packages' tests use.
need_pytorch() {
    local prefix list requirements=()
    # conda-forge's PyTorch, unlike PyPI's, comes without gigabytes of CUDA.
    prefix=$(need_conda pytorch python=3.11 pip pytorch-cpu=2.13.0 numpy=2.4.6) || return
    for list in python tvm-0.27 lint; do
        requirements+=(-r "$PACKRT_SETUP/requirements/$list.txt")
    done
    PIP_ROOT_USER_ACTION=ignore flock "$PACKRT_TOOLS/.pytorch.lock" "$prefix/bin/python" -m pip \
        --quiet --disable-pip-version-check install "${requirements[@]}" >&2 || return
    echo "$prefix"
}

# need_zoo   A folder for PYTHONPATH: packages that ship real models, and others that make them.
need_zoo() {
    local list=$PACKRT_SETUP/requirements/zoo.txt vision
    vision=$(need_conda torchvision --no-deps 'torchvision ==0.28.0 cpu_py311*') || return
    echo "$(_cached zoo "$(<"$list")" _install_beside_tvm --no-deps -r "$list"):$vision/lib/python3.11/site-packages"
}

# use_opencl   PoCL 3.1, an OpenCL driver for the CPU, as the only platform.
# It is Debian's, since conda-forge's compiles nothing on a processor that its LLVM does not know.
use_opencl() {
    local prefix
    prefix=$(need_debs pocl-debian pocl-opencl-icd libpocl2 libpocl2-common ocl-icd-libopencl1) || return
    export LD_LIBRARY_PATH=$prefix/usr/lib/x86_64-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export OCL_ICD_VENDORS=$prefix/etc/OpenCL/vendors/pocl.icd POCL_CACHE_DIR=$PACKRT_TOOLS/pocl-kernels
}

# need_newer_pocl   PoCL 7.1, which has unified shared memory.
need_newer_pocl() {
    need_conda pocl pocl-cpu=7.1 ocl-icd
}

# use_vulkan   Lavapipe, a Vulkan driver for the CPU, as the only device.
use_vulkan() {
    local prefix
    prefix=$(need_vulkan) && _use_library "$prefix" libvulkan.so.1 || return
    export VK_ICD_FILENAMES=$prefix/share/vulkan/icd.d/lvp_icd.x86_64.json
}

need_vulkan() {
    need_conda vulkan mesa-lavapipe=26.2 vulkan-validation-layers=1.4.341 libvulkan-loader=1.4
}

# use_aarch64   The cross compiler under its usual name. AARCH64_ROOT holds its C library.
use_aarch64() {
    local prefix
    prefix=$(_cached aarch64 "$(declare -f _install_aarch64)" _install_aarch64) || return
    export PATH=$prefix/offered:$PATH AARCH64_ROOT=$prefix/aarch64-conda-linux-gnu/sysroot
}

_install_aarch64() {
    local tool
    _install_conda "$1" gcc_impl_linux-aarch64=14.3 sysroot_linux-aarch64=2.28 && mkdir "$1/offered" || return
    cp "$1"/lib/gcc/*/*/libgcc_s.so.1 "$1/aarch64-conda-linux-gnu/sysroot/lib64" || return
    for tool in gcc objdump strip; do
        ln -s "../bin/aarch64-conda-linux-gnu-$tool" "$1/offered/aarch64-linux-gnu-$tool" || return
    done
}

# use_qemu   Emulators of single programs, for x86-64 and aarch64.
use_qemu() {
    local prefix
    prefix=$(need_debs qemu qemu-user) || return
    PATH=$prefix/usr/bin:$PATH
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$prefix/usr/lib/x86_64-linux-gnu
}

# need_llama_cpp   llama.cpp, built for this machine.
need_llama_cpp() {
    CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' \
        need_venv llama-cpp "$PACKRT_SETUP/requirements/llama-cpp.txt"
}

# need_lint   ruff and mypy.
need_lint() {
    need_venv lint "$PACKRT_SETUP/requirements/lint.txt"
}

# need_classic_tvm   TVM 0.17.dev0, compiler and runtime. Source PREFIX/env.sh to use it.
need_classic_tvm() {
    local inputs
    inputs=$(cat "$PACKRT_SETUP"/{classic-tvm.sh,requirements/classic-tvm.txt}) || return
    _cached classic-tvm "$inputs" _install_classic_tvm
}

_install_classic_tvm() {
    local python
    python=$(need_python 3.10) || return
    bash "$PACKRT_SETUP/classic-tvm.sh" "$1" "$python/bin/python"
}

# use_rocm_target   Lets TVM compile for AMD's GPUs. That needs a recent ld.lld, and Rust ships one.
use_rocm_target() {
    ROCM_PATH=$(need_conda rocm-device-libs --no-deps rocm-device-libs=6.4.3)/lib || return
    PATH=$(rustc --print target-libdir)/../bin/gcc-ld:$PATH
    export ROCM_PATH
}

# use_std_source   Lets `cargo -Zbuild-std` build for other targets, in a folder of its own.
# The source is a far smaller download than a toolchain for each.
use_std_source() {
    local source
    source=$(rustc --print sysroot)
    if [[ ! -d $source/lib/rustlib/src ]]; then
        source=$(need_conda rust-src --no-deps "rust-src=$(rustc --version | cut -d ' ' -f 2)") || return
    fi
    export RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$source/lib/rustlib/src/rust/library
    export CARGO_TARGET_DIR=$CARGO_TARGET_DIR/cross
}
