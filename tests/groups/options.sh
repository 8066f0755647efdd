# The features that are off by default: ndarray, and the program cache on a Redis server, which
# listens on loopback for the length of this group.
use_program redis-server redis-server=7.4
use_opencl

features=(--locked --features "packrt-cli/redis packrt/ndarray")
cargo build "${features[@]}" --bin packrt --test api --test redis
filtered cargo test "${features[@]}" --test api -- ndarray
export PACKRT_TEST_COMMAND=$CARGO_TARGET_DIR/debug/packrt

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
redis-server --bind 127.0.0.1 --port "$port" --requirepass 'p@ss' --save '' \
    --user reader on '>reads' '~*' +@read +@connection \
    --dir "$SCRATCH" >"$SCRATCH/server.log" &
server=$!
trap 'kill "$server"; wait "$server"' EXIT
until grep -q 'Ready to accept' "$SCRATCH/server.log"; do
    kill -0 "$server" || { cat "$SCRATCH/server.log" && exit 1; }
    sleep 0.05
done

PACKRT_TEST_REDIS=redis://:p%40ss@127.0.0.1:$port \
    cargo test "${features[@]}" --test redis
