# The public surface against its snapshots.
python=$(need_python)/bin/python

compare() {
    cat >"$SCRATCH/$1"
    [[ -s $SCRATCH/$1 ]]
    [[ -z ${UPDATE_SNAPSHOTS-} ]] || cp "$SCRATCH/$1" "tests/snapshots/$1"
    diff -u "tests/snapshots/$1" "$SCRATCH/$1"
}

PATH=$(need_crate cargo-public-api 0.52.0)/bin:$PATH
for crate in rust:packrt llm:packrt-llm export:packrt-export rpc:packrt-rpc; do
    RUSTC_BOOTSTRAP=1 cargo public-api -ss --all-features -p "${crate#*:}" | compare "${crate%:*}.txt"
done

# The `c` group checks these declarations against the library's exports.
{
    sed -n '/^macro_rules! __c_functions/,/^}/p' src/abi/symbols.rs | grep -oE '\b(TVM|__)\w+\(' | tr -d '('
    grep -oE '\bpackrt_\w+\(' ffi/c/include/packrt.h | tr -d '('
    cat ffi/c/include/tvm/runtime/*.h | tr -s ' \n' ' ' | grep -oE 'TVM_DLL [a-zA-Z_ *0-9]+\([^;#]*;'
} | LC_ALL=C sort | compare c.txt

# The `python` group checks the stubs against the module.
"$python" tools/surface/python_items.py ffi/python/python/packrt | compare python.txt

{
    grep -ohE '"--[a-z-]+"' compile/packrt_compile/__main__.py | tr -d '"'
    "$python" tools/surface/python_items.py compile/packrt_compile
} | compare compile.txt

cargo test -q --locked --no-run
usage() {
    local help command
    help=$("$CARGO_TARGET_DIR/debug/packrt" "$@" -h)
    grep -oE '^ +(-\w, )?(--[a-z-]+( <\w+>)?|[<[][A-Z_]+[]>][.]*)' <<<"$help" | sed -E "s/^ +/packrt $* /"
    for command in $(sed -n '/^Commands:/,/^$/p' <<<"$help" | awk 'NF > 1 && $1 != "help" { print $1 }'); do
        usage "$@" "$command"
    done
}
usage | compare command.txt

"$CARGO_TARGET_DIR/debug/packrt" bench --json --profile --runs 1 examples/assets/digits.so out:float32:1x64 |
    "$python" tools/surface/names.py | compare names.txt
