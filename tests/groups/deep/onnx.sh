# ONNX's node tests, for every operator that TVM imports, give the results of TVM's runtime.
export_nodes() {
    rm -rf "$1"
    EXPORT_DIR=$1 PYTHONDONTWRITEBYTECODE=1 "$(need_tvm)/bin/python" tools/export/modern/onnx_nodes.py
}
recipe=$(cat tools/export/modern/{common,onnx_nodes}.py "$PACKRT_SETUP/requirements/tvm-0.27.txt")
nodes=$(_cached onnx-nodes "$recipe" export_nodes)
PACKRT_TEST_MODELS=$nodes cargo test --locked --test onnx_nodes -- --nocapture
