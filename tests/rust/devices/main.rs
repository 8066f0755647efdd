//! What every device must do, and how the shared layer treats a back end.
//!
//! `PACKRT_TEST_DEVICES` names the devices, as in `cuda:0,cuda:1`; by default they are the CPU and
//! two of the example's simulators. `PACKRT_TEST_FIXTURES` replaces the folder `tests/fixtures`.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code, reason = "its `main` is for running it as an example")]
#[path = "../../../examples/custom_device.rs"]
mod custom_device;

#[cfg(target_os = "linux")]
mod c_api;
mod cache;
mod conformance;
#[cfg(all(unix, feature = "opencl", feature = "vulkan"))]
mod discovery;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod exported;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod hardware;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod metal_kernels;
mod simulated;

use std::sync::{Mutex, OnceLock, PoisonError};

use packrt::{Device, DeviceKind, device};

use crate::custom_device::Simulator;

fn devices() -> &'static [Device] {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    DEVICES.get_or_init(|| {
        if std::env::var_os("PACKRT_CACHE_DIR").is_none() {
            // SAFETY: there is no store to trust. This keeps the tests out of the user's cache.
            unsafe { device::cache::set_stores(Vec::new()) };
        }
        if let Ok(names) = std::env::var("PACKRT_TEST_DEVICES") {
            return names.split(',').map(|name| name.trim().parse().unwrap()).collect();
        }
        vec![
            Device::CPU,
            device::register(DeviceKind::EXTENSION, Simulator::new(1 << 30)).unwrap(),
            #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
            device::register(DeviceKind::METAL, metal_kernels::for_metal()).unwrap(),
        ]
    })
}

/// Runs `test` on each device. Tests take turns, as some read a device's statistics.
fn on_each_device(mut test: impl FnMut(Device)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    for &device in devices() {
        println!("on {device}, {}", device.info().unwrap().name);
        test(device);
        device.synchronize().unwrap();
    }
}
