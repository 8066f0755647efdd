use std::ffi::c_void;
use std::ptr::NonNull;

use super::memory;
use super::stream::HostStream;
use crate::base::{Result, error};
use crate::device::{DeviceApi, DeviceClass, DeviceInfo, MemoryKind, StreamApi};

struct Host(DeviceInfo);

pub(crate) fn discover() -> Result<Vec<Box<dyn DeviceApi>>> {
    let mut info = DeviceInfo::new("host");
    info.platform = std::env::consts::OS.into();
    info.architecture = std::env::consts::ARCH.into();
    info.class = DeviceClass::Cpu;
    info.total_memory = memory::physical_size();
    info.multiprocessors = std::thread::available_parallelism().ok().map(usize::from);
    Ok(vec![Box::new(Host(info))])
}

// SAFETY: allocations are distinct, aligned and zeroed, and the stream does its work at once.
unsafe impl DeviceApi for Host {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn allocate(&self, bytes: usize, _: MemoryKind) -> Result<NonNull<c_void>> {
        memory::allocate(bytes).ok_or_else(|| error!(OUT_OF_MEMORY, "the system is out of memory"))
    }

    unsafe fn free(&self, handle: NonNull<c_void>, bytes: usize, _: MemoryKind) -> Result<()> {
        // SAFETY: `handle` is what `memory::allocate(bytes)` gave `allocate`, and has no user left.
        unsafe { memory::free(handle, bytes) };
        Ok(())
    }

    fn create_stream(&self) -> Result<Box<dyn StreamApi>> {
        Ok(Box::new(HostStream))
    }
}
