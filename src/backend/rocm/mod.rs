use crate::base::{Result, fail};
use crate::device::DeviceApi;

pub(crate) fn discover() -> Result<Vec<Box<dyn DeviceApi>>> {
    fail!(UNSUPPORTED, "this build has no back end for rocm")
}
