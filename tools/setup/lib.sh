# shellcheck shell=bash
# Installs development tools on demand. Source this file from bash, then:
#
#     tvm=$(need_tvm)
#     "$tvm/bin/python" script.py
#
# Each need_* function prints the tool's prefix on stdout, sends everything else to stderr and
# returns non-zero on failure. It does nothing if its inputs are the same as last time.
#
# Errors are passed on by hand, because bash ignores `set -e` inside $(...).

PACKRT_TOOLS=${PACKRT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/packrt-dev}
PACKRT_SETUP=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# _cached NAME INPUTS INSTALLER [ARG...]
# Runs `INSTALLER PREFIX ARG...` unless the prefix's stamp says that it already ran with INPUTS.
_cached() {
    local name=$1 prefix=$PACKRT_TOOLS/$1 digest
    digest=$(sha256sum <<<"$2")
    mkdir -p "$PACKRT_TOOLS" || return
    (
        flock 9 || exit
        [[ -f $prefix/.stamp && $(<"$prefix/.stamp") == "$digest" ]] && exit
        echo "Installing $name in $PACKRT_TOOLS"
        rm -f "$prefix/.stamp"
        "$3" "$prefix" "${@:4}" && echo "$digest" >"$prefix/.stamp"
    ) >&2 9>"$PACKRT_TOOLS/.$name.lock" || return
    echo "$prefix"
}

# need_apt PACKAGE...
need_apt() {
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    if ((${#missing[@]})); then
        ((EUID == 0)) || apt=(sudo "${apt[@]}")
        echo "Installing ${missing[*]}" >&2
        mkdir -p "$PACKRT_TOOLS" || return
        apt=(flock "$PACKRT_TOOLS/.apt.lock" "${apt[@]}")
        "${apt[@]}" update >&2 || return
        "${apt[@]}" -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
            "${missing[@]}" >&2 || return
    fi
    echo /usr
}

# need_conda NAME SPEC...   A SPEC may also be a micromamba option, such as --no-deps.
need_conda() {
    _cached "$1" "${*:2}" _install_conda "${@:2}"
}

_install_conda() {
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is not on PATH; install it and run this again"
        return 1
    fi
    rm -rf "$1"
    flock "$PACKRT_TOOLS/.conda.lock" \
        micromamba create --quiet --yes --prefix "$1" --override-channels -c conda-forge "${@:2}"
}

# need_venv NAME REQUIREMENTS_FILE [PYTHON]
need_venv() {
    local requirements
    requirements=$(cat "$2") || return
    _cached "$1" "$requirements ${3-}" _install_venv "$2" "${3:-python3}"
}

_install_venv() {
    if [[ ! -x $1/bin/python || ! -x $1/bin/pip ]]; then
        # Debian packages the venv module separately.
        "$3" -c 'import ensurepip' 2>/dev/null || need_apt python3-venv >/dev/null || return
        "$3" -m venv "$1" || return
    fi
    "$1/bin/pip" install --quiet --disable-pip-version-check -r "$2"
}

# need_xgrammar   Only its native library is used, so it gets none of its dependencies.
need_xgrammar() {
    _cached xgrammar 0.2.9 _install_beside_tvm --no-deps xgrammar==0.2.9
}

# need_rpc_tools   A folder for PYTHONPATH, with what TVM's tracker and tuner need, and pytest.
need_rpc_tools() {
    local list=$PACKRT_SETUP/requirements/rpc.txt
    _cached rpc-tools "$(<"$list")" _install_beside_tvm -r "$list"
}

_install_beside_tvm() {
    local tvm
    tvm=$(need_tvm) || return
    "$tvm/bin/pip" install --quiet --disable-pip-version-check --upgrade --target "$1" "${@:2}"
}

# need_crate NAME VERSION   Builds a program from crates.io.
need_crate() {
    _cached "$1" "$2" _install_crate "$@"
}

_install_crate() {
    nice -n 19 cargo install --quiet --locked --debug --jobs 1 --root "$1" --version "$3" "$2"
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

# need_newer_pocl   An OpenCL driver for the CPU that is newer than Debian's.
need_newer_pocl() {
    need_conda pocl pocl-cpu=7.1 ocl-icd
}

# need_llama_cpp   llama.cpp, built for this machine, and the writer of its files.
need_llama_cpp() {
    need_apt g++ >/dev/null || return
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
    python=$(_python310) && need_apt gcc g++ binutils unzip >/dev/null || return
    bash "$PACKRT_SETUP/classic-tvm.sh" "$1" "$python"
}

# A pyenv shim can be on PATH and still refuse to run, so each candidate is tried.
_python310() {
    local python prefix
    for python in python3.10 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.10.*/bin/python; do
        "$python" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && return
    done
    prefix=$(need_conda python-3.10 python=3.10) && echo "$prefix/bin/python"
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
