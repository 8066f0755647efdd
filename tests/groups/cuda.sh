# The CUDA back end, on doubles of the driver and against NVIDIA's headers, stub and NVRTC.
. tests/crates/doubles/lib.sh

wheels=$(need_venv nvrtc "$PACKRT_SETUP/requirements/nvrtc.txt")
nvidia=$(echo "$wheels"/lib/python3*/site-packages/nvidia)
stub=$(need_conda cuda-stub --no-deps cuda-driver-dev_linux-64=13.2.75)
stub=$stub/targets/x86_64-linux/lib/stubs/libcuda.so
nvrtc=$nvidia/cuda_nvrtc/lib/libnvrtc.so.12
headers=(-isystem "$nvidia/cu13/include" -isystem "$nvidia/cuda_nvrtc/include")
export DOUBLE_CUDA_TOOLKIT=$nvidia/cu13
DOUBLE_PIP_ONLY=$(need_venv nvrtc-13 "$PACKRT_SETUP/requirements/nvrtc-13.txt")
export DOUBLE_PIP_ONLY

VENDOR_FLAGS=${headers[*]} VENDOR_LIBRARIES="$stub $nvrtc" \
    filtered doubles_cargo test --quiet --test vendor -- cuda_

# Both libraries are found by their usual names. The spy takes the name that is tried first.
for release in 13 11; do
    folder=$SCRATCH/cuda-$release
    build_double "$folder/libcuda.so.1" cuda.c "${headers[@]}" "-DAS_CUDA_$release"
    build_library "$folder/libnvrtc.so.${release/11/11.2}" "$doubles/driver/spy.c" "${headers[@]}" \
        -Wl,--no-as-needed "$nvrtc"
    LD_LIBRARY_PATH=$folder:$(dirname "$nvrtc") DOUBLE_LIBRARY=$folder/libcuda.so.1 \
        run_on_double cuda $release captures:: graphs::
done
