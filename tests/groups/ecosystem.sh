# tvm-ffi's ecosystem from Rust: its test library, xgrammar, kernels in Rust, and its own crate as a client.
tvm=$(need_tvm)
. tests/rust/libraries/provide.sh

cargo test -q --locked --test libraries
cargo test -q --locked -p packrt-export --doc

packrt=(cargo run -q --locked -p packrt-cli --)
"${packrt[@]}" inspect "$PACKRT_TEST_KERNELS" >"$SCRATCH/listing"
"${packrt[@]}" inspect "$PACKRT_TEST_FFI_CLASSES" >>"$SCRATCH/listing"
"${packrt[@]}" inspect "$PACKRT_TEST_XGRAMMAR" >>"$SCRATCH/listing"
while IFS= read -r line; do
    grep -qxF -- "$line" "$SCRATCH/listing" || { echo "inspect did not print: $line" && false; }
done <<'END'
  scale(Tensor, float, Tensor) -> None
      # Writes `x * factor` to `out`.
class testing.TestObjectDerived: testing.TestObjectBase
  a: int (read-only)
  testing.add_one(int) -> int
class xgrammar.tvm_ffi_binding.GrammarMatcher
END

# The tiny model has random weights, so only the grammar can make its answer valid.
schema='{"type": "object", "required": ["ok", "size"], "properties":
    {"ok": {"type": "boolean"}, "size": {"type": "integer", "minimum": 10, "maximum": 99}}}'
cargo run -q --locked -p packrt-llm --example json_schema -- \
    "$PACKRT_TEST_XGRAMMAR" tests/fixtures/llm/chat "$schema" 'Is it?' |
    grep -xE '\{"ok": (true|false), "size": [1-9][0-9]\}'

# Every global function of tvm-ffi is ours too, or docs/c.md lists it as left out.
ffi/c/install "$SCRATCH/prefix"
"$tvm/bin/python" ffi/c/tests/compare_globals.py "$SCRATCH/prefix/lib/libpackrt_c.so" docs/c.md

# The tests of tvm-ffi's own Rust crate, on our C library.
mkdir "$SCRATCH"/{bin,lib}
ln -s "$SCRATCH/prefix/lib/libpackrt_c.so" "$PACKRT_TEST_FFI_CLASSES" "$SCRATCH/lib"
ln -s libpackrt_c.so "$SCRATCH/lib/libtvm_ffi.so"
printf '#!/bin/sh\necho %q\n' "$SCRATCH/lib" >"$SCRATCH/bin/tvm-ffi-config"
chmod +x "$SCRATCH/bin/tvm-ffi-config"
export PATH=$SCRATCH/bin:$PATH LD_LIBRARY_PATH=$SCRATCH/lib
cd "$SCRATCH"
cargo new -q --vcs none client
cargo add -q --manifest-path client/Cargo.toml tvm-ffi@=0.1.15
manifest=$(cargo metadata -q --format-version 1 --manifest-path client/Cargo.toml |
    grep -oE '[^"]*/tvm-ffi-0.1.15/Cargo.toml')
cp -R "$(dirname "$manifest")" crate
# docs/c.md says why: there is no structural walk, and tensors have an allocator of ours.
rm crate/tests/test_structural_*.rs
sed -i '/^\[\[test\]\]$/,/^$/d; /^autotests/d' crate/Cargo.toml
cargo test -q --locked --manifest-path crate/Cargo.toml --tests -- --skip structural \
    --skip fails_without_an_allocator --skip raises_the_allocator_error | tee log | grep -c '^test result: ok'
(($(awk '/^test result/ { passed += $4 } END { print passed }' log) > 180))
