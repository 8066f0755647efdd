use std::ffi::c_void;
use std::ptr::NonNull;

use super::driver::{Driver, Storage};
use super::memory;
use super::program::Library;
use super::stream::Stream;
use crate::base::Once;
use crate::base::{Result, ensure, error};
use crate::device::{DeviceApi, DeviceInfo, MemoryKind, Program, ProgramApi, StreamApi};

/// What a device's streams and programs share. Like every device, it lasts as long as the process.
pub(super) struct Shared<D: Driver> {
    pub(super) driver: D,
    pub(super) info: DeviceInfo,
    /// The kernel for copies that a blit cannot do, built when the first one comes.
    pub(super) byte_copier: Once<Result<(D::Pipeline, usize)>>,
}

pub(super) struct Gpu<D: Driver>(pub(super) &'static Shared<D>);

impl<D: Driver> Gpu<D> {
    pub(super) fn new(driver: D, info: DeviceInfo) -> Self {
        Self(Box::leak(Box::new(Shared { driver, info, byte_copier: Once::new() })))
    }
}

// SAFETY: each allocation is a buffer of its own, and streams run their commands in order.
unsafe impl<D: Driver> DeviceApi for Gpu<D> {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn allocate(&self, bytes: usize, _: MemoryKind) -> Result<NonNull<c_void>> {
        memory::allocate(&self.0.driver, bytes, Storage::Private)
    }

    unsafe fn free(&self, handle: NonNull<c_void>, _: usize, _: MemoryKind) -> Result<()> {
        // SAFETY: `allocate` got `handle` from `new_buffer`, and nothing uses it after `free`.
        unsafe { self.0.driver.release(handle) };
        Ok(())
    }

    fn create_stream(&self) -> Result<Box<dyn StreamApi>> {
        Ok(Box::new(Stream::new(self.0, self.0.driver.new_queue()?, false)))
    }

    unsafe fn adopt_stream(&self, native: *mut c_void) -> Result<Box<dyn StreamApi>> {
        // SAFETY: `native` is a live stream of this device, and so an `id<MTLCommandQueue>`.
        let queue =
            NonNull::new(native).and_then(|queue| unsafe { self.0.driver.retain_queue(queue) });
        let queue = queue.ok_or_else(|| {
            error!(VALUE, "expected a command queue of {}, got {native:?}", self.0.info.name)
        })?;
        Ok(Box::new(Stream::new(self.0, queue, true)))
    }

    unsafe fn load_program(
        &self,
        program: &Program,
        _: Option<&[u8]>,
    ) -> Result<Box<dyn ProgramApi>> {
        Ok(Box::new(Library::new(&self.0.driver, program)?))
    }

    unsafe fn import_memory(
        &self,
        data: NonNull<c_void>,
        end: usize,
    ) -> Result<(NonNull<c_void>, Box<dyn Send + Sync>)> {
        // SAFETY: on Metal, DLPack's `data` is an `id<MTLBuffer>`, which the importer keeps live.
        let length = unsafe { self.0.driver.length(data) }.ok_or_else(|| {
            error!(VALUE, "expected a buffer of {}, got one of another device", self.0.info.name)
        })?;
        ensure!(end <= length, VALUE, "expected a buffer of at least {end} bytes, got {length}");
        Ok((data, Box::new(())))
    }

    fn available_memory(&self) -> Option<u64> {
        Some(self.0.info.total_memory?.saturating_sub(self.0.driver.allocated_bytes()))
    }
}
