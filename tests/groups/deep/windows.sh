# The Windows build under Wine: the API, the command, text generation, the C library and MiniLM.
fixtures=$(tools/export/windows-fixtures)
tvm=$(need_tvm)
python=$(need_pytorch)/bin/python
use_windows_target
CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS+=' --cfg wine -Aunused'

# The tests find their fixtures by path, so they run in a copy of the tree.
tree=$PACKRT_TOOLS/windows-tree
rm -rf "$tree"
mkdir "$tree"
git ls-files -coz --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$tree"
find "$tree/tests/fixtures" -name '*.so' -delete
cp -R "$fixtures"/{modern,classic,llm} "$tree/tests/fixtures"
cd "$tree"
cp "$ROOT/tests/fixtures/modern/kernels.so" tests/fixtures/linux.so
build_dll() { x86_64-w64-mingw32-gcc -shared -xc - -xnone -o "tests/fixtures/$1" "${@:2}"; }
build_dll inner.dll <<<'int inner(void) { return 42; }'
build_dll outer.dll tests/fixtures/inner.dll <<<'int inner(void); int outer(void) { return inner(); }'
build_dll dependent.dll tests/fixtures/outer.dll <<'END'
int outer(void);
int __tvm_ffi_answer(void* self, void* args, int count, long long* result) {
  result[0] = 1, result[1] = outer();
  return 0;
}
END

# MinGW's helper for this conversion returns its result where LLVM does not look.
rm tests/fixtures/modern/cases/kernels/f64_to_f16.json
# Wine 8 cannot replace an open file. The others need the committed fixtures of earlier versions.
cargo test --locked --quiet --no-fail-fast -p packrt -p packrt-cli -p packrt-llm --lib --bins --tests -- \
    --skip concurrent_writers --skip earlier_compilers --skip each_place_of_a_chat --skip folders_as_people
packrt=$WINDOWS_BUILT/debug/packrt.exe

CARGO_PROFILE=dev ffi/c/install "$SCRATCH/prefix"
export WINEPATH=$SCRATCH/prefix/bin
cd tests/fixtures
c_program() {
    x86_64-w64-mingw32-gcc -I"$SCRATCH/prefix/include" "$tree/ffi/c/$1.c" "${@:2}" \
        -L"$SCRATCH/prefix/lib" -lpackrt_c -o "$SCRATCH/program.exe"
}
c_program example/add
classic=$(wine "$SCRATCH/program.exe" classic/kernels.so vector_add)
modern=$(wine "$SCRATCH/program.exe" modern/kernels.so add_f32)
[[ $classic == $'2 4 6\r' && $modern == $'2 4 6\r' ]]
c_program example/digits
reads_the_digits wine "$SCRATCH/program.exe" "$tree/examples/assets/digits.dll" <"$tree/examples/assets/digits.txt"
c_test() { c_program "tests/$1" "${@:2}" && wine "$SCRATCH/program.exe"; }
c_test language
c_test own_api
c_test classic_api classic/kernels_sys.o
c_test ffi_api -I"$(echo "$tvm"/lib/python3*/site-packages/tvm_ffi/include)" modern/system_mlp/*.o

cd "$SCRATCH"
PACKRT_TEST_COMMAND=$packrt PACKRT_TEST_FIXTURES=$tree/tests/fixtures PYTHONPATH=$ROOT/compile PYTHONDONTWRITEBYTECODE=1 \
    "$python" -m pytest -q -p no:cacheprovider --basetemp tests "$ROOT/tests/under_wine.py"
