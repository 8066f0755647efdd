//! The host as a device.

mod device;
mod memory;
mod stream;

pub(crate) use device::discover;
