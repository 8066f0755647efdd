//! An application's own Vulkan code. It destroys nothing.

use std::ffi::c_void;

use ash::vk::{self, Handle};
use packrt::vulkan::Handles;

pub struct Application {
    pub handles: Handles,
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    device: ash::Device,
}

pub struct MappedBuffer {
    pub raw: u64,
    mapping: *mut c_void,
}

impl MappedBuffer {
    pub fn read(&self) -> [f32; 4] {
        // SAFETY: the tests map four floats, and read them when the device is idle.
        unsafe { self.mapping.cast::<[f32; 4]>().read() }
    }
}

fn pointer(handle: impl Handle) -> *mut c_void {
    handle.as_raw() as *mut c_void
}

impl Application {
    /// Opens the first queue of the first device.
    pub fn new() -> Self {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let mut features = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
        // SAFETY: the loader stays loaded, and the structures are complete.
        unsafe {
            let loader = Box::leak(Box::new(libloading::Library::new("libvulkan.so.1").unwrap()));
            let get_instance_proc_addr = *loader.get("vkGetInstanceProcAddr").unwrap();
            let entry = ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr });
            let info = vk::InstanceCreateInfo::default().application_info(&application);
            let instance = entry.create_instance(&info, None).unwrap();
            let physical = instance.enumerate_physical_devices().unwrap()[0];
            let info = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queues)
                .push_next(&mut features);
            let device = instance.create_device(physical, &info, None).unwrap();
            let (own, queue) = (pointer(device.handle()), pointer(device.get_device_queue(0, 0)));
            let handles =
                Handles::new(pointer(instance.handle()), pointer(physical), own, queue, 0);
            Self { handles, instance, physical, device }
        }
    }

    pub fn buffer(&self, bytes: u64) -> MappedBuffer {
        use vk::BufferUsageFlags as Usage;
        let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        let coherent = |ty: &vk::MemoryType| {
            ty.property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
        };
        // SAFETY: the device is live, and the memory is made to the buffer's size.
        unsafe {
            let buffer = self
                .device
                .create_buffer(&vk::BufferCreateInfo::default().size(bytes).usage(usage), None)
                .unwrap();
            let types = self.instance.get_physical_device_memory_properties(self.physical);
            let info = vk::MemoryAllocateInfo::default()
                .allocation_size(self.device.get_buffer_memory_requirements(buffer).size)
                .memory_type_index(types.memory_types.iter().position(coherent).unwrap() as u32);
            let memory = self.device.allocate_memory(&info, None).unwrap();
            self.device.bind_buffer_memory(buffer, memory, 0).unwrap();
            let mapping = self.device.map_memory(memory, 0, bytes, Default::default()).unwrap();
            MappedBuffer { raw: buffer.as_raw(), mapping }
        }
    }

    fn submit(&self, queue: *mut c_void, record: impl FnOnce(vk::CommandBuffer)) {
        // SAFETY: the objects are live, and the caller has the queue to itself.
        unsafe {
            let pool = self.device.create_command_pool(&Default::default(), None).unwrap();
            let one =
                vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            let commands = self.device.allocate_command_buffers(&one).unwrap();
            self.device.begin_command_buffer(commands[0], &Default::default()).unwrap();
            record(commands[0]);
            self.device.end_command_buffer(commands[0]).unwrap();
            let info = vk::SubmitInfo::default().command_buffers(&commands);
            self.device
                .queue_submit(vk::Queue::from_raw(queue as u64), &[info], vk::Fence::null())
                .unwrap();
        }
    }

    /// Sets the first `bytes` of a buffer after the queue's earlier work, without waiting.
    pub fn fill(&self, queue: *mut c_void, buffer: u64, bytes: u64, value: f32) {
        let (all, write) = (vk::PipelineStageFlags::ALL_COMMANDS, vk::AccessFlags::MEMORY_WRITE);
        let barrier = vk::MemoryBarrier::default().src_access_mask(write).dst_access_mask(write);
        // SAFETY: the command buffer is recording, and the tests fill within bounds.
        self.submit(queue, |commands| unsafe {
            self.device.cmd_pipeline_barrier(
                commands,
                all,
                all,
                Default::default(),
                &[barrier],
                &[],
                &[],
            );
            self.device.cmd_fill_buffer(
                commands,
                vk::Buffer::from_raw(buffer),
                0,
                bytes,
                value.to_bits(),
            );
        });
    }

    /// Writes a word twice with no barrier between, and waits.
    pub fn race(&self, buffer: u64) {
        // SAFETY: as for `fill`. The hazard only leaves the word's value open.
        self.submit(self.handles.queue, |commands| unsafe {
            (0..2).for_each(|value| {
                self.device.cmd_fill_buffer(commands, vk::Buffer::from_raw(buffer), 0, 4, value)
            });
        });
        // SAFETY: nothing else uses the device.
        unsafe { self.device.device_wait_idle() }.unwrap();
    }
}
