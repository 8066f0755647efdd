use std::time::{Duration, Instant};

use crate::backend::own;
use crate::base::Result;
use crate::device::{Address, EventApi, StreamApi};

/// Does each operation before returning.
pub(super) struct HostStream;

impl StreamApi for HostStream {
    unsafe fn upload(&self, from: *const u8, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: `to` is a host address here, and both ranges hold `bytes` and do not overlap.
        unsafe { from.copy_to_nonoverlapping(to.pointer(), bytes) };
        Ok(())
    }

    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: `from` is a host address here, and `to` has room for `bytes` outside that range.
        unsafe { from.pointer().copy_to_nonoverlapping(to, bytes) };
        Ok(())
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: `from` is `bytes` of host memory apart from `to`, which is what `upload` takes.
        unsafe { self.upload(from.pointer(), to, bytes) }
    }

    unsafe fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: `to` is a host address here, and the runtime checked that `bytes` fit after it.
        unsafe { to.pointer().write_bytes(0, bytes) };
        Ok(())
    }

    fn record(&self) -> Result<Box<dyn EventApi>> {
        Ok(Box::new(HostEvent(Instant::now())))
    }

    fn wait(&self, _: &dyn EventApi) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

struct HostEvent(Instant);

impl EventApi for HostEvent {
    fn is_complete(&self) -> Result<bool> {
        Ok(true)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn elapsed_since(&self, start: &dyn EventApi) -> Result<Duration> {
        Ok(self.0 - own::<Self>(start)?.0)
    }
}
