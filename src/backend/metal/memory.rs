//! Buffers, and copies at any alignment.

use std::ffi::c_void;
use std::ptr::NonNull;

use super::device::Shared;
use super::driver::{Command, Dispatch, Driver, Storage};
use crate::base::{Result, error};
use crate::device::Address;

/// On macOS, a blit's offsets and size must be multiples of this.
pub(super) const BLIT_ALIGNMENT: usize = 4;

const BYTE_COPIER: &str = "
kernel void copy_bytes(const device uchar* from [[buffer(0)]], device uchar* to [[buffer(1)]],
                       constant ulong* range [[buffer(2)]],
                       uint first [[thread_position_in_grid]], uint step [[threads_per_grid]]) {
    for (ulong i = first; i < range[2]; i += step) to[range[1] + i] = from[range[0] + i];
}";
const BYTE_COPIER_MAX_GROUPS: usize = 1024;

pub(super) fn allocate(
    driver: &impl Driver,
    bytes: usize,
    storage: Storage,
) -> Result<NonNull<c_void>> {
    let buffer = driver.new_buffer(bytes, storage);
    buffer.ok_or_else(|| error!(OUT_OF_MEMORY, "Metal has no room for a buffer of {bytes} bytes"))
}

/// A shared buffer that carries bytes between the host and a private one.
pub(super) struct Staging<D: Driver> {
    driver: &'static D,
    buffer: NonNull<c_void>,
}

// SAFETY: Metal's buffers are not tied to a thread.
unsafe impl<D: Driver> Send for Staging<D> {}

impl<D: Driver> Staging<D> {
    pub(super) fn new(driver: &'static D, bytes: usize) -> Result<Self> {
        Ok(Self { driver, buffer: allocate(driver, bytes, Storage::Shared)? })
    }

    pub(super) fn address(&self) -> Address {
        Address { handle: self.buffer.as_ptr(), offset: 0 }
    }

    pub(super) fn contents(&self) -> *mut u8 {
        // SAFETY: the buffer is live and shared.
        unsafe { self.driver.contents(self.buffer) }.as_ptr()
    }
}

impl<D: Driver> Drop for Staging<D> {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours. A command buffer that uses it has retained it.
        unsafe { self.driver.release(self.buffer) }
    }
}

/// Gives `submit` a command that copies the range: a blit if it is aligned, or else a kernel.
pub(super) fn copy<D: Driver>(
    device: &Shared<D>,
    from: Address,
    to: Address,
    bytes: usize,
    submit: impl FnOnce(Command<'_, D>) -> Result<()>,
) -> Result<()> {
    if [from.offset, to.offset, bytes].iter().all(|n| n.is_multiple_of(BLIT_ALIGNMENT)) {
        return submit(Command::Copy { from, to, bytes });
    }
    let driver = &device.driver;
    let build = || driver.new_pipeline(&driver.compile(BYTE_COPIER, false)?, "copy_bytes");
    let (pipeline, threads) =
        device.byte_copier.get_or_init(build).as_ref().map_err(Clone::clone)?;
    // A binding's offset has to be aligned too, so the offsets travel as scalars.
    submit(Command::Dispatch(Dispatch {
        pipeline,
        buffers: &[Address { offset: 0, ..from }, Address { offset: 0, ..to }],
        scalars: &[from.offset as u64, to.offset as u64, bytes as u64],
        grid: [bytes.div_ceil(*threads).min(BYTE_COPIER_MAX_GROUPS), 1, 1],
        block: [*threads, 1, 1],
        shared_memory: 0,
    }))
}
