# What a newcomer does, outside the checkout: the packaged crate, a git dependency, `cargo install`.
rustfmt --check --edition 2024 tests/crates/outside/{build.rs,src/lib.rs,src/bin/*.rs}
export FIXTURES=$ROOT/tests/fixtures

cargo package -q --locked --allow-dirty --no-verify -p packrt
tar -xzf "$CARGO_TARGET_DIR"/package/packrt-*.crate -C "$SCRATCH"
mv "$SCRATCH"/packrt-* "$SCRATCH/packaged"
. tests/crates/outside/snapshot.sh

run_outside() {
    local dependency=$1 program
    shift
    rm -rf "$SCRATCH/outside"
    cp -R tests/crates/outside "$SCRATCH/outside"
    # The same versions as the checkout's, so that they are compiled already.
    cp Cargo.lock "$SCRATCH/outside"
    sed -i "s|path = \"../../..\"|$dependency|" "$SCRATCH/outside/Cargo.toml"
    for program; do
        (cd "$SCRATCH/outside" && cargo build -q --bin "$program")
        (cd "$FIXTURES" && env -i "$CARGO_TARGET_DIR/debug/$program")
    done
}
run_outside "path = \"$SCRATCH/packaged\"" loaded linked extended
run_outside "git = \"file://$SCRATCH/repository\"" loaded

cargo install -q --locked --debug --path cli --root "$SCRATCH/installed"
(cd "$SCRATCH" && installed/bin/packrt run packaged/examples/assets/digits.so out:float32:2x64 | grep 'float32\[2, 10\]')

reads_the_digits cargo run -q --locked --example quickstart
printed=$(cargo run -q --locked --example callbacks)
[[ $printed == '[0, 1, 4, 9, 16, 25, 36, 49]' ]]
printed=$(cargo run -q --locked --example extension)
[[ $printed == $'[1, 2]\n[3.0, 6.0]' ]]

# `cargo add packrt` brings the owner's seven packages, and nothing that compiles C.
tree=$(cargo tree --locked -p packrt --edges normal,build --prefix none | cut -d ' ' -f 1)
for package in dlpack-rs libloading once_cell dashmap half num-complex rayon; do
    grep -qx "$package" <<<"$tree"
done
[[ $(grep -cx cc <<<"$tree") == 0 ]]
