# The Vulkan back end on lavapipe. Any message from the validation layer is a failure.
use_program glslangValidator glslang=16
use_vulkan
vulkan=$(need_vulkan)

cargo test --locked --no-run --quiet
export PACKRT_TEST_COMMAND=$CARGO_TARGET_DIR/debug/packrt PACKRT_TEST_DEVICES=vulkan:0,cpu
export MESA_SHADER_CACHE_DIR=$SCRATCH
export VK_LAYER_PATH=$vulkan/share/vulkan/explicit_layer.d
export VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
export VK_LAYER_VALIDATE_SYNC=1 VK_LAYER_SYNCVAL_SHADER_ACCESSES_HEURISTIC=1
# Only the tests get these libraries; the compiler and the linker keep the system's.
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="env LD_LIBRARY_PATH=$vulkan/lib"

# The layer prints what it finds and lets the program go on.
validated() {
    RUST_TEST_NOCAPTURE=1 filtered cargo test --locked "$@" >"$SCRATCH/output" 2>&1 || {
        cat "$SCRATCH/output" >&2
        exit 1
    }
    ! grep -A 3 -E 'Validation (Error|Warning)|VUID-|SYNC-' "$SCRATCH/output" &&
        grep '^test result' "$SCRATCH/output"
}
# Lavapipe's memory is the host's, so only the second round stages every copy.
for staging in 0 1; do
    export PACKRT_TEST_VULKAN_STAGING=$staging
    validated --test devices -- conformance exported c_api
    validated --test vulkan -- --skip control
done
# The layer then holds every call to the rules of Vulkan 1.1.
cc -shared -fPIC -Wl,-Bsymbolic tests/rust/devices/drivers/vulkan_1_1.c -o "$SCRATCH/old.so"
PACKRT_VULKAN_LIBRARY=$SCRATCH/old.so validated --test devices -- conformance exported
if validated --test vulkan -- control >/dev/null; then
    echo "the layer missed an absent barrier, so its silence proves nothing" >&2
    exit 1
fi
