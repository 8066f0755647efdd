//! Fences and timestamps.

use std::time::Duration;

use ash::vk;

use super::device::Context;
use super::error::Check;
use crate::base::Result;

/// What tells the host that a batch has run. Timeline semaphores would need Vulkan 1.2.
pub(super) struct Fence {
    context: &'static Context,
    pub(super) raw: vk::Fence,
}

impl Fence {
    pub(super) fn new(context: &'static Context) -> Result<Self> {
        // SAFETY: the device is live.
        let raw = unsafe { context.device.create_fence(&Default::default(), None) };
        Ok(Self { context, raw: raw.check("vkCreateFence")? })
    }

    pub(super) fn has_fired(&self) -> Result<bool> {
        // SAFETY: `self` destroys the fence only when dropped, and keeps its device.
        unsafe { self.context.device.get_fence_status(self.raw) }.check("vkGetFenceStatus")
    }

    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: `self` destroys the fence only when dropped, and keeps its device.
        unsafe { self.context.device.wait_for_fences(&[self.raw], true, u64::MAX) }
            .check("vkWaitForFences")
    }

    /// # Safety
    /// No batch that signals it is running.
    pub(super) unsafe fn reset(&mut self) -> Result<()> {
        // SAFETY: the fence is live and not in use, and the borrow keeps other threads off it.
        unsafe { self.context.device.reset_fences(&[self.raw]) }.check("vkResetFences")
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: the batch that signals it keeps it until it has run.
        unsafe { self.context.device.destroy_fence(self.raw, None) };
    }
}

/// One reading of the device's clock. The batch that writes it keeps it until it has run.
pub(super) struct Timestamp {
    context: &'static Context,
    pub(super) pool: vk::QueryPool,
}

impl Timestamp {
    pub(super) fn new(context: &'static Context) -> Result<Self> {
        let info =
            vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(1);
        // SAFETY: `context` keeps the device, and `info` points to nothing.
        let pool = unsafe { context.device.create_query_pool(&info, None) };
        Ok(Self { context, pool: pool.check("vkCreateQueryPool")? })
    }

    fn ticks(&self) -> Result<u64> {
        let (mut ticks, flags) =
            ([0u64], vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT);
        // SAFETY: the pool is live, and has one query of 64 bits.
        unsafe { self.context.device.get_query_pool_results(self.pool, 0, &mut ticks, flags) }
            .check("vkGetQueryPoolResults")?;
        Ok(ticks[0])
    }

    /// Zero if `start` is the later one. Both have been written.
    pub(super) fn since(&self, start: &Self) -> Result<Duration> {
        let adapter = &self.context.adapter;
        // The counter may be narrower than 64 bits, and wrap round.
        let unused = 64 - adapter.timestamp_bits.clamp(1, 64);
        let ticks = (self.ticks()?.wrapping_sub(start.ticks()?) << unused) as i64 >> unused;
        Ok(Duration::from_nanos((ticks as f64 * f64::from(adapter.limits.timestamp_period)) as u64))
    }
}

impl Drop for Timestamp {
    fn drop(&mut self) {
        // SAFETY: no batch that uses the pool is left.
        unsafe { self.context.device.destroy_query_pool(self.pool, None) };
    }
}
