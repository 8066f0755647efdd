# The program cache on a Redis server, which listens on loopback for the length of this group.
# The server's own package would start a system service; this one holds the same program.
need_apt redis-tools ocl-icd-libopencl1 pocl-opencl-icd python3 >/dev/null
ln -s /usr/bin/redis-check-rdb "$SCRATCH/redis-server"

cargo build --locked -p packrt-cli --features redis
export PACKRT_TEST_COMMAND=$CARGO_TARGET_DIR/debug/packrt POCL_CACHE_DIR=$PACKRT_TOOLS/pocl-kernels
export OCL_ICD_VENDORS=/etc/OpenCL/vendors/pocl.icd

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
"$SCRATCH/redis-server" --bind 127.0.0.1 --port "$port" --requirepass 'p@ss' --save '' \
    --user reader on '>reads' '~*' +@read +@connection \
    --dir "$SCRATCH" >"$SCRATCH/server.log" &
server=$!
trap 'kill "$server"; wait "$server"' EXIT
until grep -q 'Ready to accept' "$SCRATCH/server.log"; do
    kill -0 "$server" || { cat "$SCRATCH/server.log" && exit 1; }
    sleep 0.05
done

PACKRT_TEST_REDIS=redis://:p%40ss@127.0.0.1:$port \
    cargo test --locked -p packrt --features redis --test redis
