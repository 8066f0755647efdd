//! Finding devices, with loaders that are absent or only list things.

use packrt::{Device, DeviceKind, Tensor, device};

use crate::support::{assert_fails, compile_c, isolated_with};

#[test]
fn gpus_come_first_whatever_the_loaders_order() {
    let folder = tempfile::tempdir().unwrap();
    let loader = folder.path().join("loader.so");
    compile_c(include_str!("platforms.c"), &loader, &[]);
    for order in ["FORWARD", "REVERSED"] {
        isolated_with(&[("PACKRT_OPENCL_LIBRARY", loader.to_str().unwrap()), (order, "1")], || {
            let devices = device::list(DeviceKind::OPENCL).unwrap();
            let names: Vec<_> = devices.iter().map(|device| &device.info().unwrap().name).collect();
            assert_eq!(names, ["first card", "second card", "integrated", "processor"]);
            assert_eq!(Device::opencl(0).info().unwrap().platform, "c");
            let refused = Tensor::zeros::<u8>([1], Device::opencl(0));
            assert_fails(refused, "NotImplementedError", &["lacks clCreate"]);
        });
    }
}

#[test]
fn an_absent_loader_is_named() {
    let absent = "libabsent.so";
    isolated_with(&[("PACKRT_OPENCL_LIBRARY", absent), ("PACKRT_VULKAN_LIBRARY", absent)], || {
        for device in [Device::opencl(0), Device::vulkan(0)] {
            assert!(!device.exists());
            assert_fails(
                Tensor::zeros::<f32>([1], device),
                "RuntimeError",
                &[absent, &device.to_string()],
            );
        }
        Tensor::zeros::<f32>([1], Device::CPU).unwrap();
    });
}
