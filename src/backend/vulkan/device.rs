//! Finding devices, and each one's logical device and queue.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::Mutex;

use ash::vk;

use super::driver;
use super::error::Check;
use super::features::Features;
use super::memory::{Buffer, Heap, Residence};
use super::program::Pipelines;
use super::stream::Timeline;
use crate::base::Once;
use crate::base::{Error, Result, ensure, error, fail};
use crate::device::{
    DeviceApi, DeviceClass, DeviceInfo, KERNEL_ALIGNMENT, MemoryKind, Program, ProgramApi,
    StreamApi,
};

pub(crate) fn discover() -> Result<Vec<Box<dyn DeviceApi>>> {
    let instance = driver::create_instance()?;
    // SAFETY: the instance is live.
    let found = unsafe { instance.enumerate_physical_devices() };
    let (mut devices, mut refusal) = (Vec::new(), None);
    for physical in found.check("vkEnumeratePhysicalDevices")? {
        // SAFETY: the instance listed the device, and is never destroyed.
        match unsafe { Adapter::new(instance.clone(), physical, None) } {
            Ok(adapter) => devices.push(adapter),
            Err(error) => refusal = Some(error),
        }
    }
    if let Some(error) = refusal.filter(|_| devices.is_empty()) {
        return Err(error);
    }
    // The loader's order can depend on the display.
    devices.sort_by_key(|adapter| (adapter.info.name.clone(), adapter.uuid));
    Ok(devices.into_iter().map(|adapter| Box::new(VulkanDevice::new(adapter)) as _).collect())
}

/// A physical device, and what it offers.
#[derive(Clone)]
pub(super) struct Adapter {
    pub(super) instance: ash::Instance,
    pub(super) physical: vk::PhysicalDevice,
    pub(super) family: u32,
    pub(super) info: DeviceInfo,
    pub(super) limits: vk::PhysicalDeviceLimits,
    pub(super) features: Features,
    pub(super) largest_buffer: u64,
    /// Zero if the queue keeps no time.
    pub(super) timestamp_bits: u32,
    uuid: [u8; vk::UUID_SIZE],
}

fn text<E>(text: Result<&CStr, E>) -> String {
    text.map(|text| text.to_string_lossy().into_owned()).unwrap_or_default()
}

fn version(packed: u32) -> String {
    let (major, minor) = (vk::api_version_major(packed), vk::api_version_minor(packed));
    format!("{major}.{minor}.{}", vk::api_version_patch(packed))
}

impl Adapter {
    /// Uses the queue family `family`, or else the best for computing.
    ///
    /// # Safety
    /// `physical` is a device of `instance`, which is for the release that `driver::version` gives
    /// or a later one, and outlives every use of the result.
    pub(super) unsafe fn new(
        instance: ash::Instance,
        physical: vk::PhysicalDevice,
        family: Option<u32>,
    ) -> Result<Self> {
        // SAFETY: `physical` is a device of the live `instance`, and these are Vulkan 1.0 calls.
        let (basic, families, memory) = unsafe {
            (
                instance.get_physical_device_properties(physical),
                instance.get_physical_device_queue_family_properties(physical),
                instance.get_physical_device_memory_properties(physical),
            )
        };
        let (name, api) = (text(basic.device_name_as_c_str()), basic.api_version);
        ensure!(
            api >= vk::API_VERSION_1_1,
            UNSUPPORTED,
            "expected Vulkan 1.1 or later, but {name} has {}",
            version(api)
        );
        let usable = (0..).zip(families).filter(|(index, properties)| {
            properties.queue_flags.contains(vk::QueueFlags::COMPUTE)
                && family.is_none_or(|family| family == *index)
        });
        // A queue that draws nothing does not wait behind the desktop.
        let (family, queues) = usable
            .min_by_key(|(_, properties)| properties.queue_flags.contains(vk::QueueFlags::GRAPHICS))
            .ok_or_else(|| error!(VALUE, "expected a queue family that computes on {name}"))?;
        // SAFETY: the device is the instance's.
        let offered = unsafe { instance.enumerate_device_extension_properties(physical) };
        let offered = offered.check("vkEnumerateDeviceExtensionProperties")?;
        let usable = api.min(driver::version()?);
        let mut subgroups = vk::PhysicalDeviceSubgroupProperties::default();
        let mut sizes = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut identity = vk::PhysicalDeviceIDProperties::default();
        let mut maker = vk::PhysicalDeviceDriverProperties::default();
        let mut chain = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut subgroups)
            .push_next(&mut sizes)
            .push_next(&mut identity);
        if usable >= vk::API_VERSION_1_2
            || driver::lists(&offered, ash::khr::driver_properties::NAME)
        {
            chain = chain.push_next(&mut maker);
        }
        // SAFETY: `instance` and `physical` both have the release `usable`, which is at least 1.1,
        // and the chain has only structures that the device knows.
        let features = unsafe {
            instance.get_physical_device_properties2(physical, &mut chain);
            Features::of(&instance, physical, usable, &offered)
        };
        let mut info = describe(name, &basic, &memory);
        info.platform = text(maker.driver_name_as_c_str());
        if info.platform.is_empty() {
            info.platform = format!("vendor {:#x}", basic.vendor_id);
        }
        info.driver_version =
            format!("{} ({:#x})", text(maker.driver_info_as_c_str()), basic.driver_version);
        info.warp_size = Some(subgroups.subgroup_size as usize);
        Ok(Self {
            instance,
            physical,
            family,
            info,
            limits: basic.limits,
            features,
            largest_buffer: sizes.max_memory_allocation_size,
            timestamp_bits: queues.timestamp_valid_bits,
            uuid: identity.device_uuid,
        })
    }

    fn open(&self) -> Result<&'static Context> {
        let extensions = Vec::from_iter(self.features.extensions.iter().map(|name| name.as_ptr()));
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(self.family)
            .queue_priorities(&[1.0])];
        let mut features = self.features.clone();
        let mut chain = features.chain();
        let info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .push_next(&mut chain);
        // SAFETY: only what the device offers is asked for, and it is never destroyed.
        unsafe {
            let device = self.instance.create_device(self.physical, &info, None);
            let device = device.check("vkCreateDevice")?;
            let queue = device.get_device_queue(self.family, 0);
            Context::new(self.clone(), device, queue)
        }
    }
}

fn describe(
    name: String,
    basic: &vk::PhysicalDeviceProperties,
    memory: &vk::PhysicalDeviceMemoryProperties,
) -> DeviceInfo {
    let (mut info, limits) = (DeviceInfo::new(name), &basic.limits);
    info.platform_version = format!("Vulkan {}", version(basic.api_version));
    info.architecture = version(basic.api_version);
    info.class = match basic.device_type {
        vk::PhysicalDeviceType::DISCRETE_GPU => DeviceClass::DiscreteGpu,
        vk::PhysicalDeviceType::INTEGRATED_GPU => DeviceClass::IntegratedGpu,
        vk::PhysicalDeviceType::CPU => DeviceClass::Cpu,
        _ => DeviceClass::Accelerator,
    };
    info.memory_kinds.push(MemoryKind::Pinned);
    let heaps = memory.memory_heaps_as_slice().iter();
    let local = heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    info.total_memory = local.map(|heap| heap.size).max();
    info.offset_alignment =
        KERNEL_ALIGNMENT.max(limits.min_storage_buffer_offset_alignment as usize);
    info.max_threads_per_block = limits.max_compute_work_group_invocations as usize;
    info.max_block = limits.max_compute_work_group_size.map(|limit| limit as usize);
    info.max_grid = limits.max_compute_work_group_count.map(|limit| limit as usize);
    info.max_shared_memory = limits.max_compute_shared_memory_size as usize;
    info
}

/// A logical device and its queue, for the rest of the process's life.
pub(super) struct Context {
    pub(super) adapter: Adapter,
    pub(super) device: ash::Device,
    /// Vulkan leaves it to us to take turns at a queue.
    pub(super) queue: Mutex<vk::Queue>,
    /// For naming the queue, never for using it.
    pub(super) queue_handle: vk::Queue,
    pub(super) heap: Heap,
}

impl Context {
    /// # Safety
    /// The device and the queue are the adapter's, and outlive every use of the result.
    pub(super) unsafe fn new(
        adapter: Adapter,
        device: ash::Device,
        queue: vk::Queue,
    ) -> Result<&'static Self> {
        let heap = Heap::new(&adapter, &device)?;
        Ok(Box::leak(Box::new(Self {
            adapter,
            device,
            queue: queue.into(),
            queue_handle: queue,
            heap,
        })))
    }
}

pub(super) struct VulkanDevice {
    adapter: Adapter,
    /// Made at first use, since listing devices should not claim their memory.
    pub(super) context: Once<Result<&'static Context>>,
}

impl VulkanDevice {
    fn new(adapter: Adapter) -> Self {
        Self { adapter, context: Once::new() }
    }

    pub(super) fn opened(context: &'static Context) -> Self {
        Self { adapter: context.adapter.clone(), context: Ok(context).into() }
    }

    pub(super) fn context(&self) -> Result<&'static Context> {
        self.context.get_or_init(|| self.adapter.open()).as_ref().copied().map_err(Error::clone)
    }
}

// SAFETY: each allocation is a buffer with memory of its own, and barriers keep streams in order.
unsafe impl DeviceApi for VulkanDevice {
    fn info(&self) -> &DeviceInfo {
        &self.adapter.info
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<c_void>> {
        let context = self.context()?;
        if kind == MemoryKind::Pinned {
            return context.pin(bytes);
        }
        let buffer = Buffer::new(context, bytes, Residence::Device)?;
        Ok(NonNull::from(Box::leak(Box::new(buffer))).cast())
    }

    unsafe fn free(&self, handle: NonNull<c_void>, _: usize, kind: MemoryKind) -> Result<()> {
        if kind == MemoryKind::Pinned {
            return self.context()?.unpin(handle);
        }
        // SAFETY: `allocate` leaked this box.
        drop(unsafe { Box::from_raw(handle.cast::<Buffer>().as_ptr()) });
        Ok(())
    }

    fn create_stream(&self) -> Result<Box<dyn StreamApi>> {
        Ok(Box::new(Timeline::new(self.context()?)?))
    }

    unsafe fn load_program(
        &self,
        program: &Program,
        binary: Option<&[u8]>,
    ) -> Result<Box<dyn ProgramApi>> {
        // SAFETY: the SPIR-V and the pipeline cache in `binary` are trusted by `load_program`.
        Ok(Box::new(unsafe { Pipelines::new(self.context()?, program, binary) }?))
    }

    unsafe fn import_memory(
        &self,
        _: NonNull<c_void>,
        _: usize,
    ) -> Result<(NonNull<c_void>, Box<dyn Send + Sync>)> {
        fail!(UNSUPPORTED, "DLPack defines no handle for Vulkan; use vulkan::adopt_buffer")
    }

    unsafe fn export_memory(&self, _: NonNull<c_void>) -> Result<NonNull<c_void>> {
        fail!(UNSUPPORTED, "DLPack defines no handle for Vulkan; use vulkan::buffer")
    }
}
