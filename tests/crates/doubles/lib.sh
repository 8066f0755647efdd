# shellcheck shell=bash
# What the cuda and rocm groups share. It is sourced by them, under tests/run.

doubles=$ROOT/tests/crates/doubles
export DOUBLE_BUILD_KERNEL=$doubles/kernel/build DOUBLE_KERNELS=$CARGO_TARGET_DIR/host-kernels
export DOUBLE_FIXTURES=$SCRATCH/fixtures DOUBLE_COMPILED=$SCRATCH/compiled
export PACKRT_CACHE_DIR=$SCRATCH/cache
mkdir -p "$DOUBLE_KERNELS" "$DOUBLE_FIXTURES" "$DOUBLE_COMPILED"
unset PACKRT_CACHE_REDIS PACKRT_{CUDA,NVRTC,HIP,HIPRTC}_LIBRARY CUDA_HOME CUDA_PATH ROCM_PATH HIP_PATH
unset VIRTUAL_ENV CONDA_PREFIX PYTHONPATH

# doubles_cargo COMMAND [ARG...]
doubles_cargo() {
    cargo "$1" --locked --manifest-path "$doubles/Cargo.toml" "${@:2}"
}

# build_library OUTPUT FILE_OR_FLAG...
build_library() {
    mkdir -p "$(dirname "$1")"
    gcc -std=gnu11 -shared -fPIC -g -Wall -Wextra -Werror -Wno-missing-field-initializers \
        -Wl,-Bsymbolic -o "$@"
}

# build_double OUTPUT VENDOR_FILE [FLAG...]
build_double() {
    build_library "$1" "$doubles"/driver/{core.c,memory.c,streams.c,modules.c,"$2"} "${@:3}"
}

# run_on_double KIND RELEASE [FILTER...]
# The conformance suite, then the tests that look inside the driver.
run_on_double() {
    echo "--- the $1 $2 double"
    PACKRT_TEST_DEVICES=$1:0,$1:1 filtered cargo test --locked --quiet --test devices -- conformance:: exported::
    DOUBLE_KIND=$1 DOUBLE_RELEASE=$2 filtered doubles_cargo test --quiet --test driver -- common:: sharing:: "$1::" "${@:3}"
}

# Classic TVM made its PTX with LLVM, so the OpenCL form of the same kernels stands in as source.
doubles_cargo run --quiet -- "$DOUBLE_FIXTURES" \
    "$ROOT"/tests/fixtures/{gpu/cuda/*.so,classic/kernels_opencl.so}
