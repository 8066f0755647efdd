//! One submission's commands, and everything that must live until they have run.

use std::ptr::NonNull;
use std::sync::Arc;

use ash::vk;

use super::device::Context;
use super::error::Check;
use super::event::{Fence, Timestamp};
use super::memory::{Buffer, Place, Residence};
use crate::base::{Result, locked};

/// Enough to spread a submission's cost, and few enough that the device starts early.
const LAUNCHES: u32 = 32;
/// A copy is several times quicker to record than a launch, so a batch has room for more.
const COMMANDS: u32 = 256;
/// Staging memory is taken in chunks of at least this size, of which a batch keeps one.
const CHUNK: usize = 256 << 10;
/// The most that one command stages. A batch that has staged this much is submitted.
pub(super) const STAGING_PIECE: usize = 16 << 20;
/// The most storage buffers that a kernel may take.
pub(super) const BINDINGS: u32 = 256;

/// Bytes that reach the host's memory once the batch has run.
struct Delivery {
    from: NonNull<u8>,
    to: *mut u8,
    bytes: usize,
}

// SAFETY: `Batch::deliver_later` requires that both ranges stay valid, whichever thread waits.
unsafe impl Send for Delivery {}

/// What a command is, for the barriers round it.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Transfer,
    Compute,
}

pub(super) struct Batch {
    context: &'static Context,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    descriptors: vk::DescriptorPool,
    count: u32,
    launches: u32,
    bindings: u32,
    chunks: Vec<Buffer>,
    /// Bytes taken from the last chunk, and from them all.
    used: usize,
    staged: usize,
    deliveries: Vec<Delivery>,
    /// Shared with threads that are waiting for it.
    pub(super) fence: Arc<Fence>,
    timestamps: Vec<Arc<Timestamp>>,
}

impl Batch {
    pub(super) fn new(context: &'static Context) -> Result<Self> {
        let mut batch = Self {
            context,
            pool: vk::CommandPool::null(),
            commands: vk::CommandBuffer::null(),
            descriptors: vk::DescriptorPool::null(),
            count: 0,
            launches: 0,
            bindings: 0,
            chunks: Vec::new(),
            used: 0,
            staged: 0,
            deliveries: Vec::new(),
            fence: Arc::new(Fence::new(context)?),
            timestamps: Vec::new(),
        };
        let pool = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::TRANSIENT)
            .queue_family_index(context.adapter.family);
        // A batch is full at `BINDINGS`, which its last kernel may overshoot by as much again.
        let sizes = [
            (vk::DescriptorType::STORAGE_BUFFER, 2 * BINDINGS),
            (vk::DescriptorType::UNIFORM_BUFFER, LAUNCHES),
        ];
        let sizes =
            sizes.map(|(ty, descriptor_count)| vk::DescriptorPoolSize { ty, descriptor_count });
        let descriptors =
            vk::DescriptorPoolCreateInfo::default().max_sets(LAUNCHES).pool_sizes(&sizes);
        let device = &context.device;
        // SAFETY: the device is live, and the structures are complete.
        unsafe {
            batch.pool = device.create_command_pool(&pool, None).check("vkCreateCommandPool")?;
            let one = vk::CommandBufferAllocateInfo::default()
                .command_pool(batch.pool)
                .command_buffer_count(1);
            batch.commands =
                device.allocate_command_buffers(&one).check("vkAllocateCommandBuffers")?[0];
            batch.descriptors = device
                .create_descriptor_pool(&descriptors, None)
                .check("vkCreateDescriptorPool")?;
        }
        Ok(batch)
    }

    /// Starts recording.
    ///
    /// # Safety
    /// The batch is new, or has run.
    pub(super) unsafe fn begin(&mut self) -> Result<()> {
        (self.count, self.launches, self.bindings, self.used, self.staged) = (0, 0, 0, 0, 0);
        match Arc::get_mut(&mut self.fence) {
            // SAFETY: the batch is new or has run, and no other batch signals its fence.
            Some(fence) => unsafe { fence.reset() }?,
            None => self.fence = Arc::new(Fence::new(self.context)?),
        }
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        let (device, info) =
            (&self.context.device, vk::CommandBufferBeginInfo::default().flags(once));
        // SAFETY: the batch is new or has run, so the device uses nothing from either pool.
        unsafe {
            device.reset_command_pool(self.pool, Default::default()).check("vkResetCommandPool")?;
            device
                .reset_descriptor_pool(self.descriptors, Default::default())
                .check("vkResetDescriptorPool")?;
            device.begin_command_buffer(self.commands, &info).check("vkBeginCommandBuffer")
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.count >= COMMANDS
            || self.launches >= LAUNCHES
            || self.bindings >= BINDINGS
            || self.staged >= STAGING_PIECE
    }

    /// The command buffer, ready for a command that follows all earlier work on the queue.
    ///
    /// Signatures do not say which buffers a kernel writes, so every command gets a barrier.
    pub(super) fn next_command(&mut self, stage: Stage) -> vk::CommandBuffer {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stages};
        match stage {
            Stage::Transfer => {
                self.barrier(Stages::TRANSFER, Access::TRANSFER_READ | Access::TRANSFER_WRITE)
            }
            Stage::Compute => {
                self.launches += 1;
                self.barrier(Stages::COMPUTE_SHADER, Access::SHADER_READ | Access::SHADER_WRITE)
            }
        }
        self.count += 1;
        self.commands
    }

    fn barrier(&mut self, before: vk::PipelineStageFlags, access: vk::AccessFlags) {
        let barrier = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::MEMORY_WRITE)
            .dst_access_mask(access);
        let (device, after) = (&self.context.device, vk::PipelineStageFlags::ALL_COMMANDS);
        // SAFETY: streams only use a batch between `begin` and `submit`.
        unsafe {
            device.cmd_pipeline_barrier(
                self.commands,
                after,
                before,
                Default::default(),
                &[barrier],
                &[],
                &[],
            );
        }
    }

    /// # Safety
    /// Both ranges are in bounds, distinct, and valid until the batch has run.
    pub(super) unsafe fn copy(&mut self, from: Place, to: Place, bytes: usize) {
        let region =
            vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: bytes as u64 };
        let commands = self.next_command(Stage::Transfer);
        // SAFETY: `commands` is recording, and the region is in bounds of buffers that outlast it.
        unsafe { self.context.device.cmd_copy_buffer(commands, from.buffer, to.buffer, &[region]) };
    }

    /// Host memory for this batch alone, which may also be bound as a uniform buffer.
    pub(super) fn stage(&mut self, bytes: usize) -> Result<(Place, NonNull<u8>)> {
        let alignment = self.context.adapter.limits.min_uniform_buffer_offset_alignment.max(16);
        let mut start = self.used.next_multiple_of(alignment as usize);
        if self.chunks.last().is_none_or(|chunk| start + bytes > chunk.size) {
            self.chunks.push(Buffer::new(self.context, bytes.max(CHUNK), Residence::Host)?);
            start = 0;
        }
        (self.used, self.staged) = (start + bytes, self.staged + bytes);
        let chunk = &self.chunks[self.chunks.len() - 1];
        // SAFETY: the mapping covers the chunk, and `start` is within that.
        Ok((chunk.at(start), unsafe { chunk.mapping()?.add(start) }))
    }

    /// # Safety
    /// `from` is this batch's staging memory, and `to` is valid until a wait for the batch returns.
    pub(super) unsafe fn deliver_later(&mut self, from: NonNull<u8>, to: *mut u8, bytes: usize) {
        self.deliveries.push(Delivery { from, to, bytes });
    }

    /// A set for a layout with that many bindings, at most [`BINDINGS`].
    ///
    /// # Safety
    /// The layout is a live one of this device.
    pub(super) unsafe fn descriptor_set(
        &mut self,
        layout: vk::DescriptorSetLayout,
        bindings: usize,
    ) -> Result<vk::DescriptorSet> {
        self.bindings += bindings as u32;
        let layouts = [layout];
        let info = vk::DescriptorSetAllocateInfo::default()
            .descriptor_pool(self.descriptors)
            .set_layouts(&layouts);
        // SAFETY: `layout` is a live one of this device, and the pool is this batch's alone.
        let sets = unsafe { self.context.device.allocate_descriptor_sets(&info) };
        Ok(sets.check("vkAllocateDescriptorSets")?[0])
    }

    /// Notes the time at which the commands so far have run.
    pub(super) fn write_timestamp(&mut self, timestamp: Arc<Timestamp>) {
        let (device, end) = (&self.context.device, vk::PipelineStageFlags::BOTTOM_OF_PIPE);
        // SAFETY: the batch is recording, and keeps the query.
        unsafe {
            device.cmd_reset_query_pool(self.commands, timestamp.pool, 0, 1);
            device.cmd_write_timestamp(self.commands, end, timestamp.pool, 0);
        }
        self.timestamps.push(timestamp);
    }

    /// Ends recording, and hands the batch to the queue.
    ///
    /// # Safety
    /// The batch is recording, and is kept until it has run.
    pub(super) unsafe fn submit(&mut self) -> Result<()> {
        // A wait alone does not make writes visible to the host.
        self.barrier(
            vk::PipelineStageFlags::HOST,
            vk::AccessFlags::HOST_READ | vk::AccessFlags::HOST_WRITE,
        );
        let (device, commands) = (&self.context.device, [self.commands]);
        let info = vk::SubmitInfo::default().command_buffers(&commands);
        // SAFETY: the batch is recording, and is kept until it has run. `begin` left its fence
        // unsignalled, and the queue is locked for the call.
        unsafe {
            device.end_command_buffer(self.commands).check("vkEndCommandBuffer")?;
            let queue = locked(&self.context.queue);
            device.queue_submit(*queue, &[info], self.fence.raw).check("vkQueueSubmit")
        }
    }

    /// Completes the downloads, and lets go of what the commands needed.
    ///
    /// # Safety
    /// The batch has run.
    pub(super) unsafe fn finish(&mut self) {
        for Delivery { from, to, bytes } in self.deliveries.drain(..) {
            // SAFETY: the batch has run, so its staging memory at `from` is filled, and not yet
            // freed. `deliver_later` requires that `to` stays valid until now.
            unsafe { from.as_ptr().copy_to_nonoverlapping(to, bytes) };
        }
        self.chunks.retain(|chunk| chunk.size == CHUNK);
        self.chunks.truncate(1);
        self.timestamps.clear();
    }

    /// Keeps a failed stream from writing to host memory later.
    pub(super) fn cancel_downloads(&mut self) {
        self.deliveries.clear();
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        // SAFETY: streams only drop a batch that is not running. Null handles are ignored.
        unsafe {
            self.context.device.destroy_command_pool(self.pool, None);
            self.context.device.destroy_descriptor_pool(self.descriptors, None);
        }
    }
}
