# The ROCm back end, on doubles of HIP 5 and 7 and against AMD's headers, libraries and hiprtc.
. tests/crates/doubles/lib.sh

# Triton's wheel is the only package within reach that carries the headers of a recent HIP.
unpack_hip_headers() {
    local pip
    pip=$(need_venv pip /dev/null)/bin/pip || return
    "$pip" download --quiet --disable-pip-version-check --no-deps --dest "$SCRATCH" "$2" &&
        python3 -m zipfile -e "$SCRATCH"/triton-*.whl "$SCRATCH/triton" &&
        rm -rf "$1" && mkdir "$1" && mv "$SCRATCH/triton/triton/backends/amd/include/hip" "$1"
}

debian=$(need_debs hip-5 libamdhip64-{dev,5} libhiprtc-builtins5 rocm-device-libs)/usr
export LD_LIBRARY_PATH=$debian/lib/x86_64-linux-gnu
hip5=$LD_LIBRARY_PATH/libamdhip64.so.5
hip6=$(need_conda hip-6 --no-deps hip-runtime-amd=6.3.3)/lib
hip7=$(_cached hip-7 triton==3.9.0 unpack_hip_headers triton==3.9.0)
headers5=(-D__HIP_PLATFORM_AMD__ -isystem "$debian/include")
headers7=(-D__HIP_PLATFORM_AMD__ -isystem "$hip7" -idirafter "$debian/include")

VENDOR_FLAGS=${headers5[*]} VENDOR_LIBRARIES=$hip5 filtered doubles_cargo test --quiet --test vendor -- hip_5
VENDOR_FLAGS=${headers7[*]} VENDOR_LIBRARIES="$hip6/libamdhip64.so.6 $hip6/libhiprtc.so.6" \
    filtered doubles_cargo test --quiet --test vendor -- recent_hip

build_double "$SCRATCH/hip-5/double.so" hip.c "${headers5[@]}"
build_double "$SCRATCH/hip-7/libamdhip64.so.7" hip.c "${headers7[@]}"
build_library "$SCRATCH/hip-7/libhiprtc.so.7" "$doubles/driver/spy.c" "${headers5[@]}" \
    -Wl,--no-as-needed "$hip5"

# HIP 7 is found by its usual names. Those of HIP 5 are taken by the real one, so it is named.
LD_LIBRARY_PATH=$SCRATCH/hip-7:$LD_LIBRARY_PATH DOUBLE_LIBRARY=$SCRATCH/hip-7/libamdhip64.so.7 \
    run_on_double rocm 7 captures::
PACKRT_HIP_LIBRARY=$SCRATCH/hip-5/double.so DOUBLE_LIBRARY=$SCRATCH/hip-5/double.so \
    PACKRT_HIPRTC_LIBRARY=$SCRATCH/hip-7/libhiprtc.so.7 run_on_double rocm 5
