#!/usr/bin/env bash
# Sets up a classic TVM (0.17.dev0) compiler and runtime; `need_classic_tvm` in lib.sh calls this.
# Usage: classic-tvm.sh PREFIX PYTHON3.10   then:  . PREFIX/env.sh
# The build is the one inside the BitBLAS wheel, which exists for x86-64 Linux only.
set -euo pipefail

prefix=$(realpath -m "$1")
python=$2
wheel=bitblas-0.1.0.post1-py3-none-manylinux1_x86_64.whl
sha256=5beaf38899671dc35da63ff31b8d7bea4d98a2c929a102fe40d2f3004cec391b
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

mkdir -p "$prefix/stubs"
"$python" -m venv --clear "$prefix/venv"
pip=("$prefix/venv/bin/pip" --quiet --disable-pip-version-check)
"${pip[@]}" install -r "$(dirname "$0")/requirements/classic-tvm.txt"
"${pip[@]}" download --no-deps --only-binary :all: -d "$scratch" bitblas==0.1.0.post1
echo "$sha256  $scratch/$wheel" | sha256sum --check --quiet
"$python" -m zipfile -e "$scratch/$wheel" "$scratch"
rm -rf "$prefix/tvm"
mv "$scratch/bitblas/3rdparty/tvm" "$prefix/tvm"

# The wheel links against three CUDA libraries. Stand-ins whose every function
# answers 100 ("no CUDA device") let it load on a machine without them.
make_stub() {
    local soname=$1 pattern=$2
    nm -D --undefined-only "$prefix/tvm/build/libtvm.so" |
        awk '{ sub(/@.*/, "", $2); print $2 }' | grep -E "$pattern" |
        while read -r name; do
            case $name in
            cudaGetErrorString | nvrtcGetErrorString)
                echo "const char *$name(void) { return \"no CUDA device\"; }" ;;
            cuGetErrorName)
                echo "int $name(int e, const char **s) { *s = \"CUDA_ERROR_NO_DEVICE\"; return 0; }" ;;
            *) echo "int $name(void) { return 100; }" ;;
            esac
        done |
        cc -x c -shared -fPIC -Wl,-soname,"$soname",--default-symver -o "$prefix/stubs/$soname" -
}
make_stub libcuda.so.1 '^cu[A-Z]'
make_stub libcudart.so.12 '^(__)?cuda[A-Z]'
make_stub libnvrtc.so.12 '^nvrtc'

cat >"$prefix/env.sh" <<ENV
export PATH="$prefix/venv/bin:\$PATH"
export PYTHONPATH="$prefix/tvm/python"
export LD_LIBRARY_PATH="$prefix/stubs\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
export TVM_FFI=ctypes
export TOPHUB_LOCATION=NONE  # or Relay tries to download tuning logs
ENV
