"""MiniLM for OpenCL, with dynamic batch and sequence length -> minilm_opencl.so.

The wheel has no OpenCL runtime, so the cases hold onnxruntime's results.
"""

import math

import onnx
import onnxruntime
import tvm
import tvm_ffi
from huggingface_hub import hf_hub_download
from tvm import relax, tirx
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import dlight

import cpu_schedule
from common import OUT, cpu_target, record
from export_minilm import REPO, TEXTS, encode, fetch_vocabulary, run_reference

MAX_THREADS = 256  # the largest work group that most devices accept


def work_group_size(kernel: tirx.PrimFunc) -> int:
    extents: dict[str, int] = {}

    def visit(node: object) -> None:
        if isinstance(node, tirx.For) and node.thread_binding is not None:
            tag = str(node.thread_binding.thread_tag)
            if tag.startswith("threadIdx"):
                extents[tag] = max(extents.get(tag, 1), int(node.extent))

    tvm_ffi.structural_walk(kernel.body, visit)
    return math.prod(extents.values())


def main() -> None:
    model = hf_hub_download(REPO, "onnx/model.onnx")
    limits = {"max_num_threads": MAX_THREADS, "max_threads_per_block": MAX_THREADS}
    target = tvm.target.Target({"kind": "opencl", **limits}, host=cpu_target())
    mod = cpu_schedule.fuse(from_onnx(onnx.load(model)), target)
    gpu = dlight.gpu
    rules = [gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]
    with target:
        mod = dlight.ApplyDefaultSchedule(*rules)(mod)
    sizes = {work_group_size(f) for f in mod.functions.values() if isinstance(f, tirx.PrimFunc)}
    assert max(sizes) <= MAX_THREADS
    print(f"work-group sizes: {sorted(sizes)}")
    relax.build(mod, target).export_library(str(OUT / "minilm_opencl.so"))

    vocab, reference = fetch_vocabulary(), onnxruntime.InferenceSession(model)
    for case, texts in TEXTS.items():
        inputs = encode(vocab, texts)
        record("minilm_opencl", case, "main", inputs, [run_reference(reference, inputs)])


if __name__ == "__main__":
    main()
