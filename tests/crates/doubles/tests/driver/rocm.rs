//! What only ROCm does.

use crate::sharing::{library, on_gpu, on_stream};
use crate::support::{assert_fails, isolated, isolated_with};
use crate::*;

#[test]
fn launches_that_the_hardware_cannot_express_are_refused() {
    isolated(|| {
        let out = integers(4, gpu(0));
        let clustered = reverse(&["clusterCtaIdx.x"]).run((0, &out, 2, 2, 2, 8));
        assert_fails(clustered, "NotImplementedError", &["no cluster launch"]);
        let wide = reverse(&[]).run((0, &out, 1 << 30, 4, 16));
        assert_fails(wide, "ValueError", &["fewer than 2^32 threads"]);
    });
}

/// TVM makes no HIP source, so this is its CUDA source without what only NVRTC accepts.
#[test]
fn hiprtc_compiles_the_fixtures() {
    isolated(|| {
        let cases = ["vadd", "scale", "polynomial", "two_stage", "matmul", "mlp"];
        let kernels = cases.map(|case| {
            let source =
                std::fs::read_to_string(format!("{}/{case}", variable("DOUBLE_FIXTURES"))).unwrap();
            source[source.find("extern \"C\"").unwrap()..]
                .replace("int64_t", "long long")
                .replace("alignas(64) ", "")
        });
        let image = compiled_image(&format!("{}{REVERSE}", kernels.concat()));
        let image = String::from_utf8_lossy(&image);
        for name in ["vadd", "scale", "polynomial", "two_stage", "matmul", "fused_matmul_relu"] {
            assert!(image.contains(&format!("{name}_kernel.kd")), "{name}");
        }
    });
}

#[test]
fn the_runtime_that_the_application_loaded_is_the_one_used() {
    let folder = tempfile::tempdir().unwrap();
    let own = folder.path().join("libamdhip64-0123abcd.so");
    std::fs::copy(variable("DOUBLE_LIBRARY"), &own).unwrap();
    isolated_with(&[("DOUBLE_LIBRARY", own.to_str().unwrap()), ("PACKRT_HIP_LIBRARY", "")], || {
        assert_eq!(double::live()[0], 0);
        let _tensor = integers(1, gpu(0));
        assert_eq!(double::live()[0], 1);
    });
}

#[test]
fn a_release_that_would_never_give_a_captures_memory_back_is_lent_none() {
    isolated(|| {
        let (module, stream) = (library("two_stage"), double::create_stream(0));
        let (x, out) = (on_gpu(&[0.0; 2]), on_gpu(&[9.0; 2]));
        let call = || module.function("two_stage").unwrap().run((&x, &out));
        double::select_device(0);
        drop(double::capture(stream, || {
            let tensor = on_stream(stream, || Tensor::empty([4], DataType::I32, gpu(0)));
            let outcome = on_stream(stream, call);
            if release() < 7 {
                assert_fails(tensor, "NotImplementedError", &["ROCm 6.4", "got HIP 5."]);
                assert_fails(outcome, "NotImplementedError", &["ROCm 6.4", "got HIP 5."]);
            } else {
                tensor.and(outcome).unwrap();
            }
        }));
        call().unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), [2.0; 2]);
        drop((x, out));
        gpu(0).synchronize().unwrap();
        gpu(0).trim_memory().unwrap();
        assert_eq!(double::live()[0], 0);
    });
}
