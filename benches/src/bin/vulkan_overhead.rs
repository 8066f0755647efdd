//! Launches and copies on Vulkan, against a hand-written loop on the same device.
//!
//! Prints `case packrt_ns baseline_ns`.

use ash::vk::{self, Handle};
use packrt::device::{KernelSignature, Program};
use packrt::{DataType, Device, Module, Result, Stream, Tensor, vulkan};
use packrt_benches::compare;

const LAUNCHES: usize = 256;
const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;
const STORAGE: vk::DescriptorType = vk::DescriptorType::STORAGE_BUFFER;

/// A shader that does nothing, so that only the overhead is timed.
const SHADER: &[&[u32]] = &[
    &[0x0723_0203, 0x0001_0000, 0, 5, 0],
    &[0x0002_0011, 1],                                     // OpCapability Shader
    &[0x0003_000E, 0, 1],                                  // OpMemoryModel Logical GLSL450
    &[0x0005_000F, 5, 1, u32::from_le_bytes(*b"main"), 0], // OpEntryPoint GLCompute %1 "main"
    &[0x0006_0010, 1, 17, 1, 1, 1],                        // OpExecutionMode %1 LocalSize 1 1 1
    &[0x0002_0013, 2],                                     // %2 = OpTypeVoid
    &[0x0003_0021, 3, 2],                                  // %3 = OpTypeFunction %2
    &[0x0005_0036, 2, 1, 0, 3],                            // %1 = OpFunction %2 None %3
    &[0x0002_00F8, 4, 0x0001_00FD, 0x0001_0038],           // OpLabel, OpReturn, OpFunctionEnd
];

/// The hand-written side: one command buffer for each round, and a barrier before each command.
struct Plain {
    device: ash::Device,
    queue: vk::Queue,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    descriptors: vk::DescriptorPool,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
}

impl Plain {
    fn new(handles: vulkan::Handles) -> ash::prelude::VkResult<Self> {
        let binding =
            vk::DescriptorSetLayoutBinding::default().descriptor_type(STORAGE).descriptor_count(1);
        let bindings = [0, 1, 2].map(|index| binding.binding(index).stage_flags(COMPUTE));
        let sizes = [vk::DescriptorPoolSize { ty: STORAGE, descriptor_count: 3 * LAUNCHES as u32 }];
        let constants = [vk::PushConstantRange { stage_flags: COMPUTE, offset: 0, size: 8 }];
        let code = SHADER.concat();
        // SAFETY: packrt keeps the loader and the handles alive, and the structures are complete.
        unsafe {
            let entry = ash::Entry::load().expect("the loader");
            let instance =
                ash::Instance::load(entry.static_fn(), Handle::from_raw(handles.instance as u64));
            let device =
                ash::Device::load(instance.fp_v1_0(), Handle::from_raw(handles.device as u64));
            let info =
                vk::CommandPoolCreateInfo::default().queue_family_index(handles.queue_family);
            let pool = device.create_command_pool(&info, None)?;
            let info =
                vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            let commands = device.allocate_command_buffers(&info)?[0];
            let info = vk::DescriptorPoolCreateInfo::default()
                .max_sets(LAUNCHES as u32)
                .pool_sizes(&sizes);
            let descriptors = device.create_descriptor_pool(&info, None)?;
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let sets = [device.create_descriptor_set_layout(&info, None)?];
            let info = vk::PipelineLayoutCreateInfo::default()
                .set_layouts(&sets)
                .push_constant_ranges(&constants);
            let layout = device.create_pipeline_layout(&info, None)?;
            let module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(COMPUTE)
                .module(module)
                .name(c"main");
            let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
            let pipelines =
                device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            let (pipeline, queue) =
                (pipelines.map_err(|(_, code)| code)?[0], Handle::from_raw(handles.queue as u64));
            Ok(Self {
                device,
                queue,
                pool,
                commands,
                descriptors,
                set_layout: sets[0],
                layout,
                pipeline,
            })
        }
    }

    /// Records `count` commands, submits them and waits.
    fn round(&self, count: usize, command: impl Fn()) {
        let (all, write) = (vk::PipelineStageFlags::ALL_COMMANDS, vk::AccessFlags::MEMORY_WRITE);
        let barrier = vk::MemoryBarrier::default()
            .src_access_mask(write)
            .dst_access_mask(write | vk::AccessFlags::MEMORY_READ);
        let (device, commands) = (&self.device, [self.commands]);
        // SAFETY: the last round has run, and the program's one thread is the queue's only user.
        unsafe {
            device.reset_command_pool(self.pool, Default::default()).unwrap();
            device.reset_descriptor_pool(self.descriptors, Default::default()).unwrap();
            device.begin_command_buffer(self.commands, &Default::default()).unwrap();
            for _ in 0..count {
                device.cmd_pipeline_barrier(
                    self.commands,
                    all,
                    all,
                    Default::default(),
                    &[barrier],
                    &[],
                    &[],
                );
                command();
            }
            device.end_command_buffer(self.commands).unwrap();
            let info = vk::SubmitInfo::default().command_buffers(&commands);
            device.queue_submit(self.queue, &[info], vk::Fence::null()).unwrap();
            device.queue_wait_idle(self.queue).unwrap();
        }
    }

    fn launch(&self, buffers: [vk::Buffer; 3]) {
        let (device, layouts, point) =
            (&self.device, [self.set_layout], vk::PipelineBindPoint::COMPUTE);
        let buffers = buffers.map(|buffer| vk::DescriptorBufferInfo {
            buffer,
            offset: 0,
            range: vk::WHOLE_SIZE,
        });
        let info = vk::DescriptorSetAllocateInfo::default()
            .descriptor_pool(self.descriptors)
            .set_layouts(&layouts);
        // SAFETY: a round is recording, and the buffers are live.
        unsafe {
            let sets = device.allocate_descriptor_sets(&info).unwrap();
            let write = vk::WriteDescriptorSet::default().dst_set(sets[0]).descriptor_type(STORAGE);
            device.update_descriptor_sets(&[write.buffer_info(&buffers)], &[]);
            device.cmd_bind_pipeline(self.commands, point, self.pipeline);
            device.cmd_bind_descriptor_sets(self.commands, point, self.layout, 0, &sets, &[]);
            device.cmd_push_constants(self.commands, self.layout, COMPUTE, 0, &64u64.to_le_bytes());
            device.cmd_dispatch(self.commands, 1, 1, 1);
        }
    }
}

fn main() -> Result<()> {
    let device = Device::vulkan(0);
    let stream = Stream::current(device)?;
    let zeros = || Tensor::zeros::<u8>([4 << 20], device);
    let (a, b, c) = (zeros()?, zeros()?, zeros()?);
    let parameters = [DataType::HANDLE, DataType::HANDLE, DataType::HANDLE, DataType::I32];
    let code: Vec<_> = SHADER.concat().into_iter().flat_map(u32::to_le_bytes).collect();
    let program =
        Program::new("vulkan", code, [KernelSignature::new("main", &parameters, &["blockIdx.x"])]);
    // SAFETY: the shader touches nothing.
    let kernel = unsafe { Module::from_program(device.kind(), program) }.function("main")?;
    stream.synchronize()?;
    let plain = Plain::new(vulkan::handles(device)?).expect("the baseline's objects");
    let buffers =
        [&a, &b, &c].map(|tensor| vk::Buffer::from_raw(vulkan::buffer(tensor).unwrap().handle));

    for (case, count) in [("vulkan_launch", LAUNCHES), ("vulkan_launch_and_wait", 1)] {
        let ours = |count| {
            (0..count).for_each(|_| kernel.run((&a, &b, &c, 64, 1)).unwrap());
            stream.synchronize().unwrap();
        };
        compare(case, count, ours, |count| plain.round(count, || plain.launch(buffers)));
    }

    for (case, bytes, count) in
        [("vulkan_copy_4_KiB", 4 << 10, 256), ("vulkan_copy_4_MiB", 4 << 20, 4)]
    {
        let (from, to) = (a.slice(0, ..bytes)?, b.slice(0, ..bytes)?);
        let ours = |count| {
            (0..count).for_each(|_| stream.copy(&from, &to).unwrap());
            stream.synchronize().unwrap();
        };
        let region = [vk::BufferCopy::default().size(bytes as u64)];
        // SAFETY: a round is recording, and the region is within both buffers.
        let copy = || unsafe {
            plain.device.cmd_copy_buffer(plain.commands, buffers[0], buffers[1], &region)
        };
        compare(case, count, ours, |count| plain.round(count, copy));
    }
    Ok(())
}
