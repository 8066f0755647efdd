# The Relay VM, AOT and classic Relax: from Rust, from the command, and under classic TVM's own classes.
use_opencl
tools/export/real-models "$PACKRT_TOOLS/models" classic-executors
export PACKRT_TEST_EXECUTORS=$PACKRT_TOOLS/models/classic/executors
cargo test -q --locked --features cblas --test executors

cargo build -q --locked -p packrt-cli
ffi/c/install "$SCRATCH/prefix"
packrt=$CARGO_TARGET_DIR/debug/packrt
cd "$PACKRT_TEST_EXECUTORS"
expected=$("$packrt" run vm_mlp.so vm_mlp.0.in0.npy)
[[ $expected == '0: float32[2, 10] '* ]]
apart=(vm_mlp_apart.so --bytecode vm_mlp_apart.ro)
printed=$("$packrt" run "${apart[@]}" --params vm_mlp_apart.consts data=vm_mlp.0.in0.npy)
[[ $printed == "$expected" ]]
printed=$("$packrt" inspect "${apart[@]}")
[[ $printed == *$'model\n  main(data)\n'* ]]
printed=$("$packrt" inspect aot_mlp.so)
[[ $printed == *'main(data: float32[2, 8, 8]) -> output0: float32[2, 10]'* ]]
for library in aot_mlp relax_mlp_compiled vm_attention; do
    "$packrt" bench --runs 2 --profile "$library.so" "$library.0.in0.npy" >/dev/null
done

# shellcheck source=/dev/null
. "$(need_classic_tvm)/env.sh"
PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$PYTHONPATH:$ROOT/tools/export/classic TVM_USE_RUNTIME_LIB=1 \
    TVM_LIBRARY_PATH=$SCRATCH/prefix/lib python "$ROOT/ffi/c/tests/classic_executors.py" .
