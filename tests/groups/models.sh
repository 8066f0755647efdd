# Real models, compiled on demand.
export PACKRT_TEST_MODELS=$PACKRT_TOOLS/models
tools/export/real-models "$PACKRT_TEST_MODELS" minilm resnet18 classic-resnet18
cargo test --locked --test real_models
cargo run -q --locked --example embeddings -- "$PACKRT_TEST_MODELS" | tee "$SCRATCH/ranking"
sed -n 2p "$SCRATCH/ranking" | grep -q kitten

cargo build -q --locked -p example-service
PACKRT_TEST_SERVICE=$CARGO_TARGET_DIR/debug/example-service PYTHONPATH=$(need_rpc_tools) PYTHONDONTWRITEBYTECODE=1 \
    "$(need_tvm)/bin/python" -m pytest -q -p no:cacheprovider --basetemp "$SCRATCH/tests" examples/service/tests
