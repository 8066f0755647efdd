# The last release's own programs and manual, taken from git's history, on today's packrt.
releases=(bb571ef a7eb1a0)

# Other groups open the stored samples, so those must be as each release left them.
for release in "${releases[@]}"; do
    samples=$(git ls-tree -r "$release" | grep -E '\.(pickle|program)$')
    while read -r _ _ content path; do
        git ls-files -s | grep -F "$content" >/dev/null || { echo "$path of $release has changed" && false; }
    done <<<"$samples"
done

. tests/python_packages.sh
ffi/c/install "$SCRATCH/prefix"
mkdir "$SCRATCH/released"
git archive "${releases[-1]}" | tar -xm -C "$SCRATCH/released"
cd "$SCRATCH/released"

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
for example in callbacks custom_device extension opencl_kernel gpu_model; do
    cargo run -q --example "released_$example" >/dev/null
done
cargo run -q --example released_embeddings -- "$PACKRT_TOOLS/models" | sed -n 2p | grep kitten
# The others hold the wording of messages, which is not promised.
filtered env CARGO_BIN_EXE_packrt="$PACKRT_TEST_COMMAND" cargo test -q --test command -- \
    kernels_take results_are every_form bench_reports an_array

# C programs keep the headers that they were written against.
linked=(-Iffi/c/include -pthread -L"$SCRATCH/prefix/lib" -ltvm_runtime -lm "-Wl,-rpath,$SCRATCH/prefix/lib")
cc ffi/c/example/digits.c "${linked[@]}" -o digits
reads_the_digits ./digits examples/assets/digits.so <examples/assets/digits.txt
cc ffi/c/example/add.c "${linked[@]}" -o add
./add tests/fixtures/classic/kernels.so vector_add | grep -x '2 4 6'

# Its manual, its example, its pickles and its language model's folder.
cp examples/{released_,}tutorial.rs
PACKRT_TUTORIAL=$CARGO_TARGET_DIR/debug/examples/released_tutorial \
    "$python" -m pytest -q --basetemp "$SCRATCH/tests" ffi/python/tests/test_{docs,pickling}.py -k 'not benchmark'
