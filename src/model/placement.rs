//! Classic models name the kinds of their devices, and the caller offers the devices themselves.

use crate::base::{Device, DeviceKind, Result, ensure, error};
use crate::function::CallArgs;

/// The first of `offered` that is of `kind`. The host is always there.
pub(super) fn find(kind: DeviceKind, offered: &[Device]) -> Result<Device> {
    let found = offered.iter().copied().find(|device| device.kind() == kind);
    found.or((kind == DeviceKind::CPU).then_some(Device::CPU)).ok_or_else(|| {
        error!(VALUE, "the model was compiled for {kind}, but the devices given are {offered:?}")
    })
}

/// The device that a model counts as being on: the one asked for, if it uses that.
pub(super) fn principal(used: &[Device], requested: Device) -> Device {
    used.first().copied().filter(|_| !used.contains(&requested)).unwrap_or(requested)
}

pub(super) fn warnings(device: Device, requested: Device) -> Vec<String> {
    Vec::from_iter((device != requested).then(|| {
        format!("the model was compiled for {device}, so it runs there and not on {requested}")
    }))
}

/// A client gives a type, an id and an allocator for each device. There is one allocator here.
pub(super) fn from_triples(args: CallArgs<'_>) -> Result<Vec<Device>> {
    let count = args.len();
    ensure!(
        count > 0 && count.is_multiple_of(3),
        TYPE,
        "{}: expected a device type, a device id and an allocator for each device, got {count} arguments",
        args.name
    );
    (0..count).step_by(3).map(|at| Ok(Device::from_c(args.get(at)?, args.get(at + 1)?))).collect()
}
