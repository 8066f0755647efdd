//! Vulkan's and the sub-allocator's errors.

use ash::prelude::VkResult;
use ash::vk;
use gpu_allocator::AllocationError;

use crate::base::{Error, ErrorKind, Result, error};

pub(super) trait Check<T> {
    /// Names the call that failed, and the driver's code.
    fn check(self, operation: &str) -> Result<T>;
}

impl<T> Check<T> for VkResult<T> {
    #[inline]
    fn check(self, operation: &str) -> Result<T> {
        self.map_err(|code| failure(operation, code))
    }
}

#[cold]
fn failure(operation: &str, code: vk::Result) -> Error {
    let kind = match code {
        vk::Result::ERROR_OUT_OF_HOST_MEMORY | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => {
            ErrorKind::OUT_OF_MEMORY
        }
        _ => ErrorKind::RUNTIME,
    };
    Error::new(kind, format!("{operation} failed with VK_{code:?} ({})", code.as_raw()))
}

impl<T> Check<T> for Result<T, AllocationError> {
    fn check(self, operation: &str) -> Result<T> {
        self.map_err(|cause| match cause {
            AllocationError::OutOfMemory => error!(OUT_OF_MEMORY, "{operation}: the heap is full"),
            _ => error!(RUNTIME, "{operation}: {cause}"),
        })
    }
}
