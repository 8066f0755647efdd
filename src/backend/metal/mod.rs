//! Apple GPUs.
//!
//! Only `apple` speaks Objective-C. The rest is written against [`driver::Driver`], so its tests
//! run on any system.

#[cfg(target_vendor = "apple")]
mod apple;
#[cfg(any(target_vendor = "apple", test))]
mod device;
#[cfg(any(target_vendor = "apple", test))]
mod driver;
#[cfg(any(target_vendor = "apple", test))]
mod memory;
#[cfg(any(target_vendor = "apple", test))]
mod program;
#[cfg(any(target_vendor = "apple", test))]
mod stream;
#[cfg(test)]
mod tests;

#[cfg(target_vendor = "apple")]
pub(crate) use apple::discover;

#[cfg(not(target_vendor = "apple"))]
pub(crate) fn discover() -> crate::Result<Vec<Box<dyn crate::device::DeviceApi>>> {
    let system = std::env::consts::OS;
    crate::base::fail!(UNSUPPORTED, "Metal.framework is only on Apple's systems, not on {system}")
}
