# The installed C library: headers, exports, the example, and tests under Address and LeakSanitizer.
use_program cmake cmake=4.3
use_program pkg-config pkg-config=0.29
ffi_package=$(echo "$(need_tvm)"/lib/python3*/site-packages/tvm_ffi)
prefix=$SCRATCH/prefix tests=$ROOT/ffi/c/tests
ffi/c/install "$prefix"
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
cd tests/fixtures

cbindgen=$(need_debs cbindgen cbindgen-web)/usr/bin/cbindgen
"$cbindgen" --quiet "$ROOT/ffi/c" | diff - "$prefix/include/packrt.h"
for header in packrt.h dlpack/dlpack.h tvm/runtime/c_{runtime,backend}_api.h; do
    strict=(-Wall -Wextra -pedantic -Werror -fsyntax-only -I"$prefix/include" "$prefix/include/$header")
    cc -x c -std=c99 "${strict[@]}"
    c++ -x c++ -std=c++11 "${strict[@]}"
done

# The exports are our headers' functions and tvm-ffi's, less those that docs/c.md lists as left out.
declared() { grep -hE '^TVM(_FFI)?_DLL' "$@" | grep -oE 'TVM[A-Za-z0-9]+\(' | tr -d '('; }
left_out=$(sed -n '/^## Left out/,/^## /p' "$ROOT/docs/c.md" | grep -oE '^\| [^|]*' | grep -oE 'TVM[A-Za-z]+')
exports=$(nm -D --defined-only "$prefix/lib/libpackrt_c.so" | awk '$3 !~ /^llg_/ { print $3 }' | sort)
diff <(echo "$exports") <({
    declared "$prefix"/include/tvm/runtime/*.h
    declared "$ffi_package"/include/tvm/ffi/{c_api.h,extra/c_env_api.h} | grep -vxF "$left_out"
    grep -oE '\bpackrt_\w+\(' "$prefix/include/packrt.h" | tr -d '('
    printf '%s\n' __gnu_f2h_ieee __gnu_h2f_ieee __truncdfhf2
} | sort)

cmake -S "$ROOT/ffi/c/example" -B "$SCRATCH/example" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build "$SCRATCH/example" >/dev/null
# shellcheck disable=SC2046
cc "$ROOT/ffi/c/example/add.c" $(pkg-config --cflags --libs packrt) -Wl,-rpath,"$prefix/lib" -o "$SCRATCH/example/add_pc"
for program in add add_static add_pc; do
    classic=$("$SCRATCH/example/$program" classic/kernels.so vector_add)
    modern=$("$SCRATCH/example/$program" modern/kernels.so add_f32)
    [[ $classic == '2 4 6' && $modern == '2 4 6' ]]
done

# The manual's own commands.
manual=$(sed -n "/^## Running a model with TVM/,/^## /p" "$ROOT/docs/c.md" | sed -n '/^```sh$/,/^```$/{/^```/!p}')
(cd "$ROOT" && reads_the_digits eval "$manual")

checked=(-g -fsanitize=address -pthread)
linked=(-L"$prefix/lib" -ltvm_runtime -lm "-Wl,-rpath,$prefix/lib")
cc -Wall -Werror "${checked[@]}" -I"$prefix/include" "$tests/classic_api.c" classic/kernels_sys.o "${linked[@]}" -o "$SCRATCH/classic_api"
cc "${checked[@]}" -I"$prefix/include" "$tests/backend_api.c" "${linked[@]}" -o "$SCRATCH/backend_api"
cc "${checked[@]}" -I"$ffi_package/include" "$tests/ffi_api.c" modern/system_mlp/*.o "${linked[@]}" -o "$SCRATCH/ffi_api"
c++ -std=c++17 -shared -fPIC -I"$ffi_package/include" "$tests/cpp_styles.cc" -L"$ffi_package/lib" -ltvm_ffi -o "$SCRATCH/styles.so"
c++ -std=c++17 "${checked[@]}" -I"$ffi_package/include" "$tests/cpp_host.cc" "${linked[@]}" -o "$SCRATCH/cpp_host"
for program in classic_api backend_api ffi_api cpp_host; do
    ASAN_OPTIONS=detect_leaks=1:detect_stack_use_after_return=1 timeout 300 "$SCRATCH/$program" "$SCRATCH/styles.so"
done

cc -Wall -Werror "${checked[@]}" -I"$prefix/include" "$tests/own_api.c" "${linked[@]}" -o "$SCRATCH/own_api"
reply=$("$SCRATCH/own_api")
python3 -c 'import json, sys; assert json.load(open("llm/greedy.json"))[0]["text"] == sys.argv[1]' "$reply"
diff <(sed -n '/^```c$/,/^```$/{/^```/!p}' "$ROOT/docs/c.md") "$ROOT/ffi/c/example/minilm.c"
"$ROOT/tools/export/real-models" "$PACKRT_TOOLS/models" minilm
cc -Wall -Werror "${checked[@]}" -I"$prefix/include" "$ROOT/ffi/c/example/minilm.c" "${linked[@]}" -o "$SCRATCH/minilm"
printed=$(cd "$PACKRT_TOOLS/models" && "$SCRATCH/minilm")
[[ $printed == 0.176 ]] # as ONNX Runtime gives it

cc -O1 -Wall -Werror -Wno-unused -pthread -I"$prefix/include" "$tests/service.c" "${linked[@]}" -o "$SCRATCH/service"
printed=$(timeout 300 "$SCRATCH/service")
[[ $printed == 'service: ok' ]]

for library in "$prefix"/lib/libpackrt_c.{so,a}; do
    cc -pthread -I"$prefix/include" "$tests/language.c" "$library" -lm -Wl,-rpath,"$prefix/lib" -o "$SCRATCH/language"
    "$SCRATCH/language"
done
tree=$(cd "$ROOT" && cargo tree --locked -p packrt-c --no-default-features)
[[ $tree != *tokenizers* && $tree != *minijinja* ]]

# Some test links to each export.
used=$(nm -Du "$SCRATCH"/{classic_api,backend_api,ffi_api,own_api,service,cpp_host} | awk '{ print $2 }')
if grep -vxF "$used" <<<"$exports"; then
    echo "no C test uses those" && false
fi

cc -I"$ffi_package/include" "$tests/two_copies.c" -ldl -o "$SCRATCH/two_copies"
cp "$prefix/lib/libpackrt_c.so" "$SCRATCH/second.so"
"$SCRATCH/two_copies" "$prefix/lib/libpackrt_c.so" "$SCRATCH/second.so"

# Another package's files in the prefix are left alone.
echo '/* theirs */' >"$prefix/include/dlpack/dlpack.h"
ln -sf libtheirs.so "$prefix/lib/libtvm_runtime.so"
"$ROOT/ffi/c/install" "$prefix"
[[ $(<"$prefix/include/dlpack/dlpack.h") == '/* theirs */' && $(readlink "$prefix/lib/libtvm_runtime.so") == libtheirs.so ]]

# The same kernels from Rust, where nothing exports their symbols.
cd "$ROOT"
cargo run -q --locked -p packrt-cli -- run "$SCRATCH/styles.so" --function styles out:float32:4 >"$SCRATCH/styles"
diff - "$SCRATCH/styles" <<'END'
0: float32[4] [0.0, 0.0, 0.0, 0.0]
1: float32[4] [1.0, 1.0, 1.0, 1.0]
2: float32[2] [1.0, 1.0]
3: float32[1] [7.0]
4: int64[] 8
5: int64[] 9
END
