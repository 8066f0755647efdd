# A newcomer installs each package, once as it is built and once from a git URL, and runs a model.
python=$(need_python)/bin/python
use_program pkg-config pkg-config=0.29
. tests/crates/outside/snapshot.sh
url=file://$SCRATCH/repository built=$SCRATCH/built
block() { sed -n "/^## A real model/,/^## /p" "$ROOT/README.md" | awk -v want="$1" '/^```/ { fences++; next } fences == 2 * want - 1'; }
mkdir "$built"

cargo package -q --locked --allow-dirty --no-verify --package=packrt{,-cli,-llm,-rpc,-export,-export-macros} \
    --target-dir "$built"
"$(need_pytorch)/bin/maturin" sdist --manifest-path ffi/python/Cargo.toml --out "$built"
cd "$SCRATCH"

# The README's model, by the README's commands.
"$python" -m venv user
user/bin/pip wheel --quiet --no-deps --wheel-dir "$built" repository/compile
user/bin/pip install --quiet "$built"/packrt_compile-*.whl
PATH=$SCRATCH/user/bin:$PATH bash -ec "$(block 1 | grep -v '^pip install')"
user/bin/pip install --quiet --force-reinstall --no-deps "git+$url#subdirectory=compile"
user/bin/packrt-compile model.onnx -o again.so

# The wheel. `install` tests the `packrt` crate from both sources.
cat >embed.py <<'END'
import numpy as np, onnxruntime, packrt
ids = np.array([[101, 7592, 2088, 102]])
inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
[expected] = onnxruntime.InferenceSession("model.onnx").run(None, inputs)
ours = packrt.Model(packrt.load_module("again.so"))["main"](**inputs)
np.testing.assert_allclose(np.from_dlpack(ours), expected, atol=1e-4)
END
for source in "$built"/packrt-*.tar.gz "git+$url#subdirectory=ffi/python"; do
    MATURIN_PEP517_ARGS='--profile dev' user/bin/pip install --quiet --force-reinstall --no-cache-dir "$source"
    user/bin/python embed.py
done

# The crates, which are not on crates.io, so their packages stand in for it.
mkdir .cargo
echo '[patch.crates-io]' >.cargo/config.toml
for package in "$built"/package/*.crate; do
    tar -xzmf "$package"
    folder=$(basename "$package" .crate)
    echo "${folder%-*}.path = '$SCRATCH/$folder'" >>.cargo/config.toml
done
cargo new -q --vcs none readme
block 2 >readme/src/main.rs
printf 'packrt = "0.1"\npackrt-export = "0.1"\n' >>readme/Cargo.toml
cargo run -q --manifest-path readme/Cargo.toml | grep -E '^\[{3}-?0\.[0-9]+, '
cargo install -q --debug --path packrt-cli-*/ --root from-packages
rm -r .cargo
cargo install -q --debug --locked --git "$url" packrt-cli --root from-git
for command in from-{packages,git}/bin/packrt; do
    "$command" bench --runs 1 minilm.so >/dev/null
    "$command" generate repository/tests/fixtures/llm/chat Hello --max-tokens 4 | grep -a .
done

# The C library, from a clone, and then as an archive that is unpacked elsewhere.
build_and_run_against() {
    # shellcheck disable=SC2046
    cc clone/ffi/c/example/digits.c $(PKG_CONFIG_PATH=$1/lib/pkgconfig pkg-config --cflags --libs packrt) \
        -Wl,-rpath,"$1/lib" -o digits
    reads_the_digits ./digits clone/examples/assets/digits.so <clone/examples/assets/digits.txt
}
git clone -q "$url" clone
clone/ffi/c/install prefix
build_and_run_against "$PWD/prefix"
mkdir moved
tar -C prefix -c . | tar -C moved -x
rm -r prefix
build_and_run_against "$PWD/moved"
