//! What only CUDA does.

use packrt::{Tensor, Value, registry};

use crate::support::{assert_close, assert_fails, fixture, isolated, isolated_with, npy};
use crate::*;

#[test]
fn launches_with_bare_pointers_pass_their_numbers_and_keep_to_the_limits() {
    isolated(|| {
        let source = r#"extern "C" __global__ void __launch_bounds__(32) mark(int* out, int low, long long wide) {
            out[blockIdx.y * blockDim.x + threadIdx.x] = low + (int)(wide >> 32);
        }"#;
        let parameters = [DataType::HANDLE, DataType::I32, DataType::I64];
        let signature = KernelSignature::new("mark", &parameters, &["threadIdx.x", "blockIdx.y"]);
        let (mark, out) = (kernel(Program::new("cuda", source, [signature])), integers(6, gpu(0)));
        // SAFETY: `out` outlives the launches, which stay within it.
        let data = unsafe { packrt::Value::from_pointer(out.as_ptr()) };
        let run = |low: i64, threads: i64, blocks: i64| {
            mark.run((&data, low, -7i64 << 32, threads, blocks)).and_then(|()| out.to_vec::<i32>())
        };
        assert_eq!(run(8, 3, 2).unwrap(), [1; 6]);
        assert_eq!(run(9, 2, 2).unwrap(), [2, 2, 2, 2, 1, 1]);
        assert_eq!(run(10, 0, 0).unwrap(), [3, 2, 2, 2, 1, 1]);
        assert_eq!(run(-1, 2, 1).unwrap(), [-8, -8, 2, 2, 1, 1]);
        assert_fails(run(1 << 32, 1, 1), "ValueError", &["expected int32"]);
        assert_fails(run(0, 33, 1), "ValueError", &["33 threads", "32 for this kernel"]);
        assert_fails(run(0, 1, 1 << 16), "ValueError", &["a grid of"]);
        assert_fails(run(0, 1, (1 << 32) + 1), "ValueError", &["a grid of"]);
        assert_fails(mark.run((&data, 0, 0, 1)), "TypeError", &["expected 5"]);
    });
}

#[test]
fn cluster_launches_reach_a_device_that_has_them() {
    isolated(|| {
        let tags = ["clusterCtaIdx.x", "preferredClusterCtaIdx.x", "tirx.use_cooperative_launch"];
        let reverse = reverse(&tags);
        let run = |device, blocks: usize, cluster: usize, preferred: usize| {
            reverse.run((0, &integers(64, device), blocks, 2, cluster, preferred, 8))
        };
        let phrases = ["needs compute capability 9.0", "has 8.0"];
        assert_fails(run(gpu(0), 4, 2, 4), "NotImplementedError", &phrases);
        run(gpu(0), 4, 1, 1).unwrap();
        if release() == 11 {
            assert_fails(run(gpu(1), 4, 2, 4), "NotImplementedError", &["has 8.6"]);
            return;
        }
        run(gpu(1), 32, 2, 16).unwrap();
        let (grid, block, cluster, preferred_cluster) =
            ([32, 1, 1], [2, 1, 1], [2, 1, 1], [16, 1, 1]);
        let expected = double::Launch {
            grid,
            block,
            cluster,
            preferred_cluster,
            shared_memory: 8,
            cooperative: 1,
            ..Default::default()
        };
        assert_eq!(double::last_launch(), expected);
        run(gpu(1), 6, 2, 4).unwrap();
        assert_eq!(double::last_launch().preferred_cluster, [0; 3]);
        assert_fails(run(gpu(1), 5, 2, 2), "ValueError", &["whole [2, 1, 1] clusters"]);
    });
}

#[test]
fn a_programmatic_dependency_is_only_a_hint() {
    isolated(|| {
        let reverse = reverse(&["tirx.use_programtic_dependent_launch"]);
        for (device, taken) in [(gpu(0), false), (gpu(1), release() > 11)] {
            assert_reverses(&reverse, device);
            assert_eq!(double::last_launch().programmatic, u32::from(taken));
        }
    });
}

#[test]
fn code_for_an_older_chip_overlaps_nothing() {
    isolated_with(&[("DOUBLE_PTX_VERSION", "86")], || {
        assert_reverses(&reverse(&["tirx.use_programtic_dependent_launch"]), gpu(1));
        assert_eq!(double::last_launch().programmatic, 0);
    });
}

#[test]
fn cublas_gets_only_a_product_that_fits() {
    isolated_with(&[("PACKRT_CUBLAS_LIBRARY", "/missing/libcublas.so")], || {
        let matmul = packrt::registry::get("tvm.contrib.cublas.matmul").unwrap();
        let zeros = |shape: &[usize], device| Tensor::zeros::<f32>(shape, device).unwrap();
        let (a, out) = (zeros(&[2, 3], gpu(0)), zeros(&[2, 2], gpu(0)));
        let times = |b: &Tensor| matmul.run((&a, b, &out, false, true));
        assert_fails(
            times(&zeros(&[3, 2], gpu(0))),
            "ValueError",
            &["matmul", "cannot multiply [1, 2, 3] by [1, 2, 3]"],
        );
        assert_fails(times(&zeros(&[1, 2, 3], gpu(0))), "ValueError", &["2 axes"]);
        assert_fails(times(&zeros(&[2, 3], gpu(1))), "ValueError", &["cuda:0, cuda:1"]);
        let bytes = Tensor::zeros::<i8>([2, 3], gpu(0)).unwrap();
        assert_fails(times(&bytes), "TypeError", &["float32, int8 and float32"]);
        assert_fails(times(&a), "RuntimeError", &["cannot load cuBLAS", "/missing/libcublas.so"]);
    });
}

#[test]
fn a_device_newer_than_nvrtc_gets_ptx() {
    isolated_with(&[("DOUBLE_CAPABILITY", "190")], || {
        let ptx = String::from_utf8(compiled_image(REVERSE)).unwrap();
        assert!(ptx.contains(".target sm_121"), "{ptx}");
    });
}

#[test]
fn a_device_older_than_nvrtc_is_named() {
    isolated_with(&[("DOUBLE_CAPABILITY", "35")], || {
        let outcome = reverse(&[]).run((0, &integers(4, gpu(0)), 1, 4, 16));
        assert_fails(outcome, "NotImplementedError", &["NVRTC 12", "sm_35"]);
    });
}

#[test]
fn a_fatbin_is_passed_on_whole() {
    isolated(|| {
        let cubin = compiled_image(REVERSE);
        let header = [*b"\x50\xed\x55\xba\x01\x00\x10\x00", (cubin.len() as u64).to_le_bytes()];
        assert_reverses(&reverse_in("fatbin", [header.concat(), cubin].concat(), &[]), gpu(0));
    });
}

#[test]
fn the_bundled_headers_give_the_standard_answers() {
    isolated(|| {
        compiled_image(&format!(
            "#ifdef __CUDACC_RTC__
            #include <cuda/std/cstdint>
            #include <cuda/std/type_traits>
            using namespace cuda::std;
            static_assert(sizeof(int64_t) == 8 && sizeof(uint16_t) == 2 && is_signed<int8_t>::value);
            static_assert(is_integral<const uint8_t>::value && !is_integral<float>::value);
            static_assert(is_floating_point<double>::value && !is_unsigned<int*>::value);
            static_assert(is_same_v<conditional<false, int, enable_if<true, char>::type>::type, char>);
            #endif\n{REVERSE}"
        ));
    });
}

#[test]
fn a_toolkits_headers_are_found() {
    isolated_with(&[("CUDA_HOME", &variable("DOUBLE_CUDA_TOOLKIT"))], || {
        let includes =
            "#include <cuda/std/cstdint>\n#include <cuda/std/limits>\n#include <cuda_fp16.h>";
        compiled_image(&format!("{includes}\n{REVERSE}"));
    });
}

#[test]
fn a_classic_library_runs() {
    isolated(|| {
        let module = support::load("classic/kernels_cuda.so");
        let data = |name: &str| npy(fixture(&format!("classic/data/{name}.npy")));
        let input = |name| Value::from(data(name).copy_to(gpu(1)).unwrap());
        let scalars = [Value::new(2.5).unwrap(), Value::new(-3).unwrap()];
        for (function, case, mut args) in [
            ("vector_add", "vector_add", vec![input("vector_add.a"), input("vector_add.b")]),
            ("scale_shift", "scale_shift", [&[input("scale_shift.a")][..], &scalars].concat()),
            ("mirror_workspace", "mirror", vec![input("mirror.a")]),
        ] {
            let expected = data(&format!("{case}.out"));
            let out = Tensor::zeros::<f32>(expected.shape(), gpu(1)).unwrap();
            args.push(out.clone().into());
            module.function(function).unwrap().run(args.as_slice()).unwrap();
            assert_close(&out, &expected, 1e-5, function);
        }
    });
}

#[test]
fn classic_ptx_loads_from_its_own_file() {
    isolated(|| {
        let kernel =
            support::load("classic/kernels_cuda.ptx").function("vector_add_kernel").unwrap();
        let x = support::floats(&[1.0, 2.0]).copy_to(gpu(0)).unwrap();
        let sum = Tensor::zeros::<f32>([2], gpu(0)).unwrap();
        kernel.run((&x, &x, &sum, 2, 1, 1, 1, 1, 64)).unwrap();
        assert_eq!(sum.to_vec::<f32>().unwrap(), [2.0, 4.0]);
    });
}

/// Runs `test` where the only compiler and headers are those that PyTorch's installation brings.
fn with_pips_packages_only(test: impl FnOnce()) {
    let (folder, cache) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(variable("DOUBLE_LIBRARY"), folder.path().join("libcuda.so.1"))
        .unwrap();
    let variables = [
        ("LD_LIBRARY_PATH", folder.path().to_str().unwrap()),
        ("PACKRT_CACHE_DIR", cache.path().to_str().unwrap()),
        ("VIRTUAL_ENV", &variable("DOUBLE_PIP_ONLY")),
        ("DOUBLE_CAPABILITY", "90"),
        ("DOUBLE_IDLE_KERNELS", "1"),
    ];
    // A driver for CUDA 11 cannot use that compiler.
    isolated_with(&variables, || _ = (release() == 13).then(test));
}

fn zeros(shape: &[usize], dtype: DataType) -> Tensor {
    Tensor::zeros_of(shape, dtype, gpu(0)).unwrap()
}

#[test]
fn pips_packages_compile_narrow_floats_infinity_and_wide_integers() {
    with_pips_packages_only(|| {
        let x = zeros(&[70], DataType::BF16);
        let module = support::load("gpu/cuda-only/numbers.so");
        module.function("bfloat16").unwrap().run((&x, &x, &x)).unwrap();
        assert_eq!(double::last_launch().grid, [2, 1, 1]);

        let run = |source: &str| {
            kernel(Program::new("cuda", source, [KernelSignature::new("idle", &[], &[])])).run(())
        };
        let body = "__device__ float f; __device__ __int128_t i;
            extern \"C\" __global__ void idle() { f = -INFINITY + NAN; i += 1; }";
        run(&format!("#include <cuda_fp8.h>\n#include <cuda_fp4.h>\n{body}")).unwrap();
        assert_fails(run("#include <mma.h>"), "RuntimeError", &["nvidia-cuda-crt", "CUDA_HOME"]);
    });
}

#[test]
fn tvms_host_code_encodes_a_tensor_map() {
    with_pips_packages_only(|| {
        let x = zeros(&[32, 16], DataType::F32);
        support::load("gpu/cuda-only/tiles.so").function("tiles").unwrap().run((&x, &x)).unwrap();
        assert_eq!(double::last_map()[..8], [7, 0, 16, 0, 16, 32, 64, 8]);
    });
}

#[test]
fn a_kernel_with_a_required_block_is_launched_by_clusters() {
    with_pips_packages_only(|| {
        let ranks = support::load("gpu/cuda-only/ranks.so").function("ranks").unwrap();
        ranks.run((zeros(&[4, 32], DataType::I32),)).unwrap();
        let double::Launch { grid, block, cluster, .. } = double::last_launch();
        assert_eq!((grid, block, cluster), ([2, 1, 1], [1; 3], [0; 3]));
    });
}

#[test]
fn a_tensor_map_is_checked_and_passed_by_value() {
    #[repr(align(64))]
    struct Room([u64; 16]);

    isolated(|| {
        let (mut room, data) = (Room([0; 16]), integers(64, gpu(1)));
        // SAFETY: the one pointer has room for a map, and the other is the tensor's.
        let (encode, map, address) = unsafe {
            let encode = registry::get_unchecked("runtime.cuTensorMapEncodeTiled").unwrap();
            (
                encode,
                Value::from_pointer(room.0.as_mut_ptr().cast()),
                Value::from_pointer(data.as_ptr()),
            )
        };
        let encode = |index: i32, numbers: &[i64]| {
            registry::get("__tvm_set_device")?.run((2, index))?;
            let head = [map.clone(), Value::new(DataType::I32)?, Value::new(1)?, address.clone()];
            let numbers = numbers.iter().map(|number| Value::new(number).unwrap());
            encode.run(&head.into_iter().chain(numbers).collect::<Vec<_>>()[..])
        };
        let tiling = [64, 16, 1, 0, 3, 0, 0];
        assert_fails(encode(0, &tiling), "NotImplementedError", &["capability 9.0", "has 8.0"]);
        if release() == 11 {
            return;
        }
        assert_fails(encode(1, &tiling[1..]), "TypeError", &["7 or 8 numbers", "got 6"]);
        assert_fails(encode(1, &[64, 512, 1, 0, 0, 0, 0]), "RuntimeError", &["tile: [512]"]);
        encode(1, &tiling).unwrap();

        let source = "extern \"C\" __global__ void peek(int at, const __grid_constant__ CUtensorMap map, int* out)
            { *out = map.words[at]; }";
        let parameters = [DataType::I32, KernelSignature::TENSOR_MAP, DataType::HANDLE];
        let peek =
            kernel(Program::new("cuda", source, [KernelSignature::new("peek", &parameters, &[])]));
        peek.run((4, &map, &data)).unwrap();
        encode(1, &[64, 32, 1, 0, 0, 0, 0]).unwrap();
        assert_eq!(data.to_vec::<i32>().unwrap()[0], 16);
        assert_fails(peek.run((4, &data, &data)), "TypeError", &["argument 1"]);
    });
}
