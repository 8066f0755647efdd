//! What only CUDA does.

use packrt::{Tensor, Value};

use crate::support::{assert_close, assert_fails, fixture, isolated, isolated_with, npy};
use crate::*;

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
