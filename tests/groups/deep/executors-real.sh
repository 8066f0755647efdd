# A real model on each of the Relay VM, AOT and classic Relax, against classic TVM's runtime.
tools/export/real-models "$PACKRT_TOOLS/models" classic-real
PACKRT_TEST_EXECUTORS=$PACKRT_TOOLS/models/classic/real filtered cargo test --locked --features cblas --test executors -- \
    every_recorded_call misaligned_inputs
