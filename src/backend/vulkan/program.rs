//! Compute pipelines with TVM's interface: buffers at bindings from 0, and 8 bytes for each scalar.

use std::ffi::CString;
use std::sync::Arc;

use ash::vk;
use smallvec::SmallVec;

use super::batch::{BINDINGS, Batch, Stage};
use super::device::Context;
use super::error::Check;
use super::memory::Buffer;
use super::spirv::Shader;
use crate::base::{DataType, FastMap, Result, ensure, error, fail};
use crate::device::{
    Address, KernelApi, KernelArgument, KernelSignature, Launch, Program, ProgramApi,
};

const SLOT: usize = size_of::<u64>();
const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;

pub(super) struct Pipelines {
    context: &'static Context,
    module: vk::ShaderModule,
    /// What the driver compiled, which is this program's binary.
    cache: vk::PipelineCache,
    /// One kernel that the device cannot run does not stop the others.
    kernels: FastMap<String, Result<Kernel>>,
}

impl Pipelines {
    /// # Safety
    /// The program and the binary are trusted.
    pub(super) unsafe fn new(
        context: &'static Context,
        program: &Program,
        binary: Option<&[u8]>,
    ) -> Result<Self> {
        let format = program.format.as_str();
        ensure!(
            matches!(format, "vulkan" | "spv"),
            UNSUPPORTED,
            "expected a program in the format vulkan, got {format}"
        );
        let (shader, adapter) = (Shader::parse(&program.code)?, &context.adapter);
        let mut made = Self {
            context,
            module: vk::ShaderModule::null(),
            cache: vk::PipelineCache::null(),
            kernels: FastMap::default(),
        };
        let check =
            |kernel: &KernelSignature| shader.check(&kernel.name, &adapter.info, &adapter.features);
        // Even making the module is invalid if it needs an absent feature.
        shader.check_features(&adapter.features)?;

        if let Some(first) = program.kernels.first()
            && program.kernels.iter().all(|kernel| check(kernel).is_err())
        {
            check(first)?;
        }
        let module = vk::ShaderModuleCreateInfo::default().code(&shader.words);
        let cache = vk::PipelineCacheCreateInfo::default().initial_data(binary.unwrap_or_default());
        // SAFETY: the words are trusted SPIR-V, and the cache starts empty or from trusted data.
        unsafe {
            made.module =
                context.device.create_shader_module(&module, None).check("vkCreateShaderModule")?;
            made.cache = context
                .device
                .create_pipeline_cache(&cache, None)
                .check("vkCreatePipelineCache")?;
        }
        for signature in &program.kernels {
            let kernel = check(signature).and_then(|()| made.compile(signature));
            made.kernels.insert(signature.name.clone(), kernel);
        }
        Ok(made)
    }

    fn compile(&self, signature: &KernelSignature) -> Result<Kernel> {
        let (device, limits) = (&self.context.device, &self.context.adapter.limits);
        let is_buffer = |dtype: &&DataType| dtype.code() == DataType::CODE_HANDLE;
        let buffers = signature.parameters.iter().filter(is_buffer).count();
        let limit = BINDINGS.min(limits.max_per_stage_descriptor_storage_buffers) as usize;
        ensure!(
            buffers <= limit,
            VALUE,
            "it takes {buffers} buffers, but the device allows {limit}"
        );
        let bytes = (signature.parameters.len() - buffers) * SLOT;
        let uniform = signature.uniform_scalars && bytes > 0;
        let (limit, form) = match uniform {
            true => (limits.max_uniform_buffer_range as usize, "uniform data"),
            false => (limits.max_push_constants_size as usize, "push constants"),
        };
        ensure!(
            bytes <= limit,
            VALUE,
            "it takes {bytes} bytes of {form}, but the device allows {limit}"
        );

        let mut types = vec![vk::DescriptorType::STORAGE_BUFFER; buffers];
        types.extend(uniform.then_some(vk::DescriptorType::UNIFORM_BUFFER));
        let binding = |(index, ty): (u32, &vk::DescriptorType)| {
            let binding = vk::DescriptorSetLayoutBinding::default().binding(index);
            binding.descriptor_type(*ty).descriptor_count(1).stage_flags(COMPUTE)
        };
        let bindings: Vec<_> = (0..).zip(&types).map(binding).collect();
        let constants =
            vk::PushConstantRange { stage_flags: COMPUTE, offset: 0, size: bytes as u32 };
        let constants = Vec::from_iter((bytes > 0 && !uniform).then_some(constants));
        let name =
            CString::new(&*signature.name).map_err(|_| error!(VALUE, "its name has a NUL"))?;
        let stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(COMPUTE)
            .module(self.module)
            .name(&name);
        let mut made = Pipeline {
            context: self.context,
            set_layout: vk::DescriptorSetLayout::null(),
            layout: vk::PipelineLayout::null(),
            raw: vk::Pipeline::null(),
            types,
            uniform,
        };
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: the bindings are within the device's limits.
        made.set_layout = unsafe { device.create_descriptor_set_layout(&info, None) }
            .check("vkCreateDescriptorSetLayout")?;
        let sets = [made.set_layout];
        let info = vk::PipelineLayoutCreateInfo::default()
            .set_layouts(&sets)
            .push_constant_ranges(&constants);
        // SAFETY: the set layout is live, and the constants are within the device's limit.
        made.layout = unsafe { device.create_pipeline_layout(&info, None) }
            .check("vkCreatePipelineLayout")?;
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(made.layout);
        // SAFETY: the entry point exists, and the program's maker vouched for its signature.
        let pipelines = unsafe { device.create_compute_pipelines(self.cache, &[info], None) };
        made.raw = pipelines.map_err(|(_, code)| code).check("vkCreateComputePipelines")?[0];
        Ok(Kernel(Arc::new(made)))
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: pipelines need neither once they are made. Null handles are ignored.
        unsafe {
            self.context.device.destroy_shader_module(self.module, None);
            self.context.device.destroy_pipeline_cache(self.cache, None);
        }
    }
}

impl ProgramApi for Pipelines {
    fn kernel(&self, signature: &KernelSignature) -> Result<Box<dyn KernelApi>> {
        let kernel = self.kernels.get(&signature.name).cloned();
        Ok(Box::new(kernel.ok_or_else(|| error!(KEY, "the program does not list it"))??))
    }

    fn binary(&self) -> Result<Option<Vec<u8>>> {
        // SAFETY: the cache is live.
        let data = unsafe { self.context.device.get_pipeline_cache_data(self.cache) };
        data.check("vkGetPipelineCacheData").map(Some)
    }
}

struct Pipeline {
    context: &'static Context,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    raw: vk::Pipeline,
    /// Of each binding.
    types: Vec<vk::DescriptorType>,
    /// Whether the last binding holds the scalars.
    uniform: bool,
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        let device = &self.context.device;
        // SAFETY: the runtime keeps a kernel until its launches have run. Null handles are ignored.
        unsafe {
            device.destroy_pipeline(self.raw, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

#[derive(Clone)]
pub(super) struct Kernel(Arc<Pipeline>);

impl KernelApi for Kernel {}

impl Kernel {
    /// # Safety
    /// The handle is null or live.
    unsafe fn binding(&self, address: Address, len: usize) -> Result<vk::DescriptorBufferInfo> {
        let context = self.0.context;
        // SAFETY: the closure only runs for a handle that is not null, and so is live.
        let buffer = (!address.handle.is_null()).then(|| unsafe { Buffer::behind(address) });
        let (buffer, offset) = match buffer.filter(|buffer| address.offset < buffer.size) {
            Some(buffer) => (buffer, address.offset as u64),
            None => (context.placeholder()?, 0),
        };
        // Shaders reach small elements through whole words.
        let range = (len.max(1).next_multiple_of(4) as u64).min(buffer.size as u64 - offset);
        let limit = u64::from(context.adapter.limits.max_storage_buffer_range);
        ensure!(
            range <= limit,
            VALUE,
            "it takes a buffer of {range} bytes, but the device allows {limit}"
        );
        Ok(vk::DescriptorBufferInfo { buffer: buffer.raw, offset, range })
    }

    /// The block's size is the shader's own.
    ///
    /// # Safety
    /// The batch is recording, on the kernel's device. The arguments match the kernel's signature,
    /// their handles are null or live until the batch has run, and the kernel stays in bounds.
    pub(super) unsafe fn dispatch(&self, batch: &mut Batch, launch: &Launch<'_>) -> Result<()> {
        ensure!(launch.shared_memory == 0, UNSUPPORTED, "Vulkan has no dynamic shared memory");
        let (pipeline, device) = (&*self.0, &self.0.context.device);
        let (mut buffers, mut slots) = (SmallVec::<[_; 8]>::new(), SmallVec::<[u64; 16]>::new());
        let mut lens = launch.buffer_lens.iter().copied();
        for argument in launch.arguments {
            match *argument {
                KernelArgument::Buffer(address) => {
                    // SAFETY: a launch's buffers are this device's, with handles that are null or live.
                    buffers.push(unsafe { self.binding(address, lens.next().unwrap_or(0)) }?)
                }
                KernelArgument::TensorMap(_) => fail!(UNSUPPORTED, "Vulkan has no tensor maps"),
                KernelArgument::Bits32(bits) => slots.push(bits.into()),
                KernelArgument::Bits64(bits) => slots.push(bits),
            }
        }
        let scalars: &[u8] = bytemuck::cast_slice(&slots);
        if pipeline.uniform {
            // A uniform block's size is rounded up to 16 bytes.
            let range = scalars.len().next_multiple_of(16);
            let (place, mapping) = batch.stage(range)?;
            // SAFETY: the staging memory is at least as long.
            unsafe { scalars.as_ptr().copy_to_nonoverlapping(mapping.as_ptr(), scalars.len()) };
            let (buffer, offset, range) = (place.buffer, place.offset, range as u64);
            buffers.push(vk::DescriptorBufferInfo { buffer, offset, range });
        }
        let (commands, point) =
            (batch.next_command(Stage::Compute), vk::PipelineBindPoint::COMPUTE);
        if !buffers.is_empty() {
            // SAFETY: the layout is this pipeline's.
            let set = unsafe { batch.descriptor_set(pipeline.set_layout, buffers.len()) }?;
            let write = |(index, (buffer, ty)): (u32, (_, &vk::DescriptorType))| {
                let write = vk::WriteDescriptorSet::default().dst_set(set).dst_binding(index);
                write.descriptor_type(*ty).buffer_info(std::slice::from_ref(buffer))
            };
            let writes: SmallVec<[_; 8]> =
                (0..).zip(buffers.iter().zip(&pipeline.types)).map(write).collect();
            // SAFETY: the set is new, and the arguments match the signature that its layout is from.
            unsafe {
                device.update_descriptor_sets(&writes, &[]);
                device.cmd_bind_descriptor_sets(commands, point, pipeline.layout, 0, &[set], &[]);
            }
        }
        let [x, y, z] = launch.grid.map(|blocks| blocks as u32);
        // SAFETY: the batch is recording, the scalars fill the layout's push constants, and a
        // `Launch` has its grid within the device's limits.
        unsafe {
            device.cmd_bind_pipeline(commands, point, pipeline.raw);
            if !pipeline.uniform && !scalars.is_empty() {
                device.cmd_push_constants(commands, pipeline.layout, COMPUTE, 0, scalars);
            }
            device.cmd_dispatch(commands, x, y, z);
        }
        Ok(())
    }
}
