use std::fmt;
use std::str::FromStr;

use dlpack_rs::ffi::DLDeviceType as dl;

use super::{Error, Result, error};

/// A family of devices, identified by DLPack's number for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct DeviceKind(i32);

const NAMES: [(dl::Type, &str); 15] = [
    (dl::kDLCPU, "cpu"),
    (dl::kDLCUDA, "cuda"),
    (dl::kDLCUDAHost, "cuda_host"),
    (dl::kDLOpenCL, "opencl"),
    (dl::kDLVulkan, "vulkan"),
    (dl::kDLMetal, "metal"),
    (dl::kDLVPI, "vpi"),
    (dl::kDLROCM, "rocm"),
    (dl::kDLROCMHost, "rocm_host"),
    (dl::kDLExtDev, "ext_dev"),
    (dl::kDLCUDAManaged, "cuda_managed"),
    (dl::kDLOneAPI, "oneapi"),
    (dl::kDLWebGPU, "webgpu"),
    (dl::kDLHexagon, "hexagon"),
    (dl::kDLMAIA, "maia"),
];

impl DeviceKind {
    /// The host's processors and memory.
    pub const CPU: Self = Self(dl::kDLCPU as i32);
    /// NVIDIA GPUs.
    pub const CUDA: Self = Self(dl::kDLCUDA as i32);
    /// OpenCL devices.
    pub const OPENCL: Self = Self(dl::kDLOpenCL as i32);
    /// Vulkan devices.
    pub const VULKAN: Self = Self(dl::kDLVulkan as i32);
    /// Apple GPUs.
    pub const METAL: Self = Self(dl::kDLMetal as i32);
    /// AMD GPUs.
    pub const ROCM: Self = Self(dl::kDLROCM as i32);
    /// The kind that DLPack reserves for back ends defined by an application.
    pub const EXTENSION: Self = Self(dl::kDLExtDev as i32);

    /// The kind with DLPack's device type `code`.
    pub const fn from_code(code: i32) -> Self {
        Self(code)
    }

    /// DLPack's device type.
    pub const fn code(self) -> i32 {
        self.0
    }
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        let numbered = || text.strip_prefix("device_type_")?.parse().ok();
        known.map(|(code, _)| *code as i32).or_else(numbered).map(Self).ok_or_else(|| {
            error!(VALUE, "expected cpu, cuda, rocm, metal, opencl or vulkan, got {text:?}")
        })
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.iter().find(|(code, _)| *code as i32 == self.0) {
            Some((_, name)) => f.write_str(name),
            None => write!(f, "device_type_{}", self.0),
        }
    }
}

impl fmt::Debug for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Names one device. Making the name never fails; using an absent device is an error.
///
/// It parses from and prints as `cpu`, `vulkan:0`, `cuda:1` and so on.
///
/// ```
/// # use packrt::{Device, DeviceKind};
/// let device: Device = "cuda:1".parse()?;
/// assert_eq!(device, Device::cuda(1));
/// assert_eq!((device.kind(), device.index()), (DeviceKind::CUDA, 1));
/// // `info` fails if the device is absent.
/// assert!(Device::CPU.info().is_ok());
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C)]
pub struct Device {
    kind: DeviceKind,
    index: u32,
}

impl Device {
    /// The host.
    pub const CPU: Self = Self::new(DeviceKind::CPU, 0);

    /// Device number `index` of a kind.
    pub const fn new(kind: DeviceKind, index: u32) -> Self {
        Self { kind, index }
    }

    /// A CUDA device.
    pub const fn cuda(index: u32) -> Self {
        Self::new(DeviceKind::CUDA, index)
    }

    /// A ROCm device.
    pub const fn rocm(index: u32) -> Self {
        Self::new(DeviceKind::ROCM, index)
    }

    /// A Metal device.
    pub const fn metal(index: u32) -> Self {
        Self::new(DeviceKind::METAL, index)
    }

    /// An OpenCL device.
    pub const fn opencl(index: u32) -> Self {
        Self::new(DeviceKind::OPENCL, index)
    }

    /// A Vulkan device.
    pub const fn vulkan(index: u32) -> Self {
        Self::new(DeviceKind::VULKAN, index)
    }

    /// The device's family.
    pub const fn kind(self) -> DeviceKind {
        self.kind
    }

    /// The device's number within its kind.
    pub const fn index(self) -> u32 {
        self.index
    }

    /// Whether the CPU can address this device's memory: the CPU's own, or pinned memory.
    #[inline]
    pub const fn is_host(self) -> bool {
        matches!(
            self.kind.0 as dl::Type,
            dl::kDLCPU | dl::kDLCUDAHost | dl::kDLROCMHost | dl::kDLTPUHost
        )
    }

    /// From the two integers of TVM's C interfaces. A negative id names no device.
    #[inline]
    pub(crate) const fn from_c(device_type: i32, device_id: i32) -> Self {
        Self::new(DeviceKind(device_type), device_id as u32)
    }

    /// Whether a tensor's `data` points to a descriptor, as buffers have no addresses here.
    #[inline]
    pub(crate) const fn uses_descriptors(self) -> bool {
        matches!(self.kind, DeviceKind::OPENCL | DeviceKind::VULKAN | DeviceKind::METAL)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, index) = text.split_once(':').unwrap_or((text, "0"));
        let index = index
            .parse()
            .map_err(|_| error!(VALUE, "expected a device such as cpu or cuda:0, got {text:?}"))?;
        Ok(Self::new(kind.parse()?, index))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::CPU => f.write_str("cpu"),
            Self { kind, index } => write!(f, "{kind}:{}", index as i32),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
