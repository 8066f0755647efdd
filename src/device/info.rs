/// What sort of processor a device is. Within a kind, devices are numbered in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DeviceClass {
    /// A GPU with its own memory.
    DiscreteGpu,
    /// A GPU that shares the host's memory.
    IntegratedGpu,
    /// Any other accelerator.
    #[default]
    Accelerator,
    /// The host's processors, perhaps behind a software driver.
    Cpu,
}

/// A way in which a device can hold memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's ordinary buffers.
    Device,
    /// Host memory that the device copies to and from directly.
    Pinned,
    /// OpenCL shared virtual memory.
    Svm,
    /// Intel's unified shared memory for OpenCL.
    Usm,
}

/// A device's identity and limits. Back ends start from [`DeviceInfo::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// The platform, driver or vendor that offers the device.
    pub platform: String,
    /// The version of the programming interface.
    pub platform_version: String,
    /// The driver's version.
    pub driver_version: String,
    /// What programs are compiled for, such as `8.0` on CUDA or `gfx90a` on ROCm.
    pub architecture: String,
    /// The sort of processor.
    pub class: DeviceClass,
    /// The kinds of memory that the device can use.
    pub memory_kinds: Vec<MemoryKind>,
    /// Bytes of device memory.
    pub total_memory: Option<u64>,
    /// What a buffer argument's byte offset must be a multiple of. Others are staged.
    pub offset_alignment: usize,
    /// Threads in a block, over all axes.
    pub max_threads_per_block: usize,
    /// Threads in a block, on each axis.
    pub max_block: [usize; 3],
    /// Blocks in a launch, on each axis.
    pub max_grid: [usize; 3],
    /// Bytes of shared memory that a block can ask for.
    pub max_shared_memory: usize,
    /// Threads that run in step.
    pub warp_size: Option<usize>,
    /// Multiprocessors, compute units or cores.
    pub multiprocessors: Option<usize>,
    /// The clock rate in kilohertz.
    pub clock_rate_khz: Option<u64>,
    /// 32-bit registers available to a block.
    pub registers_per_block: Option<usize>,
    /// Bytes of second-level cache.
    pub l2_cache: Option<u64>,
}

impl DeviceInfo {
    /// A device with ordinary memory and no limits.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            platform: String::new(),
            platform_version: String::new(),
            driver_version: String::new(),
            architecture: String::new(),
            class: DeviceClass::default(),
            memory_kinds: vec![MemoryKind::Device],
            total_memory: None,
            offset_alignment: super::KERNEL_ALIGNMENT,
            max_threads_per_block: usize::MAX,
            max_block: [usize::MAX; 3],
            max_grid: [usize::MAX; 3],
            max_shared_memory: usize::MAX,
            warp_size: None,
            multiprocessors: None,
            clock_rate_khz: None,
            registers_per_block: None,
            l2_cache: None,
        }
    }
}
