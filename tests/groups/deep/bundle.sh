# The bundle for real GPUs builds, and a rehearsal of it passes on PoCL, lavapipe and the CUDA double.
tests/gpu --pack "$SCRATCH/bundle"
export PACKRT_MODELS=$PACKRT_TOOLS/models
tools/export/real-models "$PACKRT_MODELS" minilm
PATH=$(need_pytorch)/bin:$PATH
export PYTHONDONTWRITEBYTECODE=1
newer_pocl=$(need_newer_pocl)
nvidia=$(echo "$(need_venv nvrtc "$PACKRT_SETUP/requirements/nvrtc.txt")"/lib/python3*/site-packages/nvidia)
toolkit=$(echo "$(need_venv nvcc "$PACKRT_SETUP/requirements/nvcc.txt")"/lib/python3*/site-packages/nvidia/cu13)

(
    . tests/crates/doubles/lib.sh
    export PACKRT_CUDA_LIBRARY=$SCRATCH/double/libcuda.so.1 PACKRT_NVRTC_LIBRARY=$SCRATCH/double/spy.so
    build_double "$PACKRT_CUDA_LIBRARY" cuda.c -isystem "$nvidia/cu13/include"
    build_library "$PACKRT_NVRTC_LIBRARY" "$doubles/driver/spy.c" -isystem "$nvidia/cuda_nvrtc/include" \
        -Wl,--no-as-needed "$nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    export LD_LIBRARY_PATH=$nvidia/cuda_nvrtc/lib CUDA_HOME=$nvidia/cu13 LIBRARY_PATH=$toolkit/lib
    PATH=$PATH:$toolkit/bin
    cd "$SCRATCH"
    bundle/gpu --tiny cuda:0 small tiles pytorch sanitizer smollm2 others
)
# The double would take minutes over so many launches, so they go to a driver that does nothing.
grep -ohE '\bcu[A-Z]\w+' src/backend/cuda{,_family}/sys.rs benches/launches.c | sort -u |
    sed 's/.*/__attribute__((weak)) int &() { return 0; }/' >"$SCRATCH/rest.c"
cc -shared -fPIC -O2 benches/idle_cuda.c "$SCRATCH/rest.c" -o "$SCRATCH/libcuda.so.1"
cd "$SCRATCH"
LD_LIBRARY_PATH=$SCRATCH bundle/gpu cuda:0 launches
(use_vulkan && bundle/gpu --tiny vulkan:0 runtime small)
use_opencl
OCL_ICD_VENDORS=$newer_pocl/etc/OpenCL/vendors/pocl.icd bundle/gpu opencl:0 runtime
bundle/gpu --tiny opencl:0 large shares bert resnet minilm
# Only these need a real GPU.
diff <(sed -n 's/^- \([^:]*:0: [^:]*\): not run.*/\1/p' report.md) - <<END
cuda:0: TVM's libraries beside PyTorch
cuda:0: sanitizer
vulkan:0: every check
opencl:0: every check
END
