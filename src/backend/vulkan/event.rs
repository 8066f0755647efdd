//! Timeline semaphores and timestamps.

use std::time::Duration;

use ash::vk;

use super::device::Context;
use super::error::Check;
use crate::base::Result;

/// A timeline semaphore. Batches that use it keep it until they have run.
pub(super) struct Semaphore {
    context: &'static Context,
    pub(super) raw: vk::Semaphore,
}

impl Semaphore {
    pub(super) fn new(context: &'static Context) -> Result<Self> {
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: the device is live, and has timeline semaphores.
        let raw = unsafe { context.device.create_semaphore(&info, None) };
        Ok(Self { context, raw: raw.check("vkCreateSemaphore")? })
    }

    pub(super) fn value(&self) -> Result<u64> {
        // SAFETY: `self` destroys the semaphore only when dropped, and keeps its device.
        unsafe { self.context.device.get_semaphore_counter_value(self.raw) }
            .check("vkGetSemaphoreCounterValue")
    }

    pub(super) fn wait(&self, value: u64) -> Result<()> {
        let (semaphores, values) = ([self.raw], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: `self` destroys the semaphore only when dropped, and keeps its device.
        unsafe { self.context.device.wait_semaphores(&info, u64::MAX) }.check("vkWaitSemaphores")
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        // SAFETY: no batch that uses the semaphore is left.
        unsafe { self.context.device.destroy_semaphore(self.raw, None) };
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
