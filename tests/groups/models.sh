# Real models, compiled on demand.
export PACKRT_TEST_MODELS=$PACKRT_TOOLS/models
tools/export/real-models "$PACKRT_TEST_MODELS" minilm resnet18 classic-resnet18
cargo test --locked --test real_models
cargo run -q --locked --example embeddings -- "$PACKRT_TEST_MODELS" | tee "$SCRATCH/ranking"
sed -n 2p "$SCRATCH/ranking" | grep -q kitten
