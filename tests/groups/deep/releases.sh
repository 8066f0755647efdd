# Each release's own programs and stored samples, taken from git's history, on today's packrt.
releases=(bb571ef)
use_opencl
pytorch=$(need_pytorch)
tools/export/real-models "$PACKRT_TOOLS/models" minilm
ffi/c/install "$SCRATCH/prefix"
cargo build -q --locked -p packrt-cli
PATH=$pytorch/bin:$PATH PYO3_PYTHON=$pytorch/bin/python MATURIN_PEP517_ARGS='--profile dev' \
    "$pytorch/bin/python" -m pip --quiet install --no-build-isolation --no-deps --target "$SCRATCH/site" ./ffi/python

for release in "${releases[@]}"; do
    old=$SCRATCH/$release
    mkdir "$old"
    git -C "$ROOT" archive "$release" | tar -xm -C "$old"
    cd "$old"

    # Its examples and the command's tests become a user's crate, which depends on this checkout.
    rm -r src
    cp "$ROOT/Cargo.lock" .
    cat >Cargo.toml <<END
package = { name = "released", edition = "2024", autotests = false, autobenches = false }
test = [{ name = "command", path = "cli/tests/command.rs" }]
workspace = {}
[dependencies]
npyz = "0.9"
packrt.path = "$ROOT"
serde_json = "1"
tempfile = "3"
END
    # Examples of the same names are in the same folder, so these must not pass for today's.
    for example in examples/*.rs; do mv "$example" "examples/released_${example#*/}"; done
    cargo build -q --examples
    reads_the_digits cargo run -q --example released_quickstart
    for example in callbacks custom_device opencl_kernel gpu_model; do
        cargo run -q --example "released_$example" >/dev/null
    done
    cargo run -q --example released_embeddings -- "$PACKRT_TOOLS/models" | sed -n 2p | grep kitten
    # The others hold the wording of messages, which is not promised.
    env CARGO_BIN_EXE_packrt="$CARGO_TARGET_DIR/debug/packrt" cargo test -q --test command -- \
        kernels_take results_are models_of every_form bench_reports an_array

    # C programs keep the headers that they were written against.
    linked=(-Iffi/c/include -pthread -L"$SCRATCH/prefix/lib" -ltvm_runtime -lm "-Wl,-rpath,$SCRATCH/prefix/lib")
    cc ffi/c/example/digits.c "${linked[@]}" -o digits
    reads_the_digits ./digits examples/assets/digits.so <examples/assets/digits.txt
    cc ffi/c/example/add.c "${linked[@]}" -o add
    [[ $(./add tests/fixtures/classic/kernels.so vector_add) == '2 4 6' ]]

    # Its manual, its example and its pickles.
    PYTHONPATH=$SCRATCH/site "$pytorch/bin/python" -m pytest -q --basetemp "$SCRATCH/tests" \
        ffi/python/tests/test_{docs,pickling}.py -k 'not tutorial and not benchmark'

    # The `rust` group opens today's copy of this sample.
    cmp tests/devices/sample.program "$ROOT/tests/rust/devices/sample.program"
done
