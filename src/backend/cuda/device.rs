use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;

use super::launch::KernelState;
use super::{compiler, error, sys};
use crate::backend::cuda_family::{
    self as family, Attributes, Captures, Gpu, Handle, Interface, Library, Vendor, text_in,
};
use crate::base::{Device, DeviceKind, Error, Once, Result};
use crate::device::{Backend, DeviceApi, DeviceInfo, DeviceState, Launch, Program};

static INTERFACE: Interface = Interface {
    title: "the CUDA driver",
    variable: "PACKRT_CUDA_LIBRARY",
    prefix: "cu",
    out_of_memory: Some(family::sys::OUT_OF_MEMORY),
    status_name: error::driver_status,
};

const ATTRIBUTES: Attributes = Attributes {
    max_threads_per_block: sys::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
    max_block: [
        sys::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        sys::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        sys::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
    ],
    max_grid: [
        sys::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        sys::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        sys::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
    ],
    max_shared_memory: sys::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    registers_per_block: sys::CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK,
    warp_size: sys::CU_DEVICE_ATTRIBUTE_WARP_SIZE,
    multiprocessors: sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
    clock_rate: sys::CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
    l2_cache: sys::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
    integrated: sys::CU_DEVICE_ATTRIBUTE_INTEGRATED,
};

pub(super) struct Driver {
    pub(super) common: family::sys::Driver,
    pub(super) cooperative: family::sys::Cooperative,
    pub(super) own: sys::Driver,
    pub(super) extended: Result<sys::Extended>,
    captures: Captures,
    pub(super) graphs: Result<sys::Graphs>,
    pub(super) tensor_maps: Result<sys::TensorMaps>,
    /// The newest CUDA release that the driver runs, as major and minor.
    pub(super) version: (c_int, c_int),
}

pub(super) struct Cuda {
    pub(super) driver: &'static Driver,
    pub(super) info: DeviceInfo,
    /// The compute capability, such as 86 for 8.6.
    pub(super) capability: usize,
    pub(super) has_clusters: bool,
    /// cuBLAS's handle, which is null until its first product.
    pub(super) blas: Mutex<Handle>,
    device: c_int,
    context: Once<Handle>,
}

fn discover() -> Result<Vec<Box<dyn DeviceApi>>> {
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    let library = Library::open(&INTERFACE, vec![name.into()])?;
    let (common, own) = (family::sys::Driver::bind(library)?, sys::Driver::bind(library)?);
    let cooperative = family::sys::Cooperative::bind(library)?;
    let (found, mut version) = (family::identify(&common, &ATTRIBUTES)?, 0);
    // SAFETY: the version is written to a local.
    unsafe { common.driver_version(&mut version) }?;
    let driver = &*Box::leak(Box::new(Driver {
        common,
        cooperative,
        own,
        extended: sys::Extended::bind(library),
        captures: Captures::bind(library, true),
        graphs: sys::Graphs::bind(library),
        tensor_maps: sys::TensorMaps::bind(library),
        version: (version / 1000, version % 1000 / 10),
    }));
    found
        .into_iter()
        .map(|(device, info)| Cuda::new(driver, device, info).map(Gpu::boxed))
        .collect()
}

pub(crate) const BACKEND: Backend =
    Backend { kind: DeviceKind::CUDA, discover, cuda_like: Gpu::<Cuda>::cuda_like };

impl Cuda {
    pub(super) fn of(device: Device) -> Result<&'static Self> {
        Ok(DeviceState::of(device)?.backend::<Gpu<Self>>()?.0)
    }

    fn new(driver: &'static Driver, device: c_int, mut info: DeviceInfo) -> Result<Self> {
        let query = |number| driver.common.attribute(device, number);
        let major = query(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = query(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        // Drivers from before clusters do not know the attribute.
        let has_clusters = query(sys::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH).is_ok_and(|has| has != 0);
        info.platform = "CUDA".into();
        info.platform_version = format!("{}.{}", driver.version.0, driver.version.1);
        info.driver_version = info.platform_version.clone();
        info.architecture = format!("{major}.{minor}");
        let (capability, context) = (major * 10 + minor, Once::new());
        let blas = Mutex::new(Handle(null_mut()));
        Ok(Self { driver, info, capability, has_clusters, blas, device, context })
    }

    /// The primary context, which the CUDA runtime and so PyTorch also use.
    ///
    /// It takes device memory, so it is retained at first use. It is never released.
    #[inline]
    fn context(&self) -> Result<*mut c_void> {
        if let Some(context) = self.context.get() {
            return Ok(context.0);
        }
        let mut context = null_mut();
        // SAFETY: the handle is written to a local. Threads that race here get the same one.
        unsafe { self.driver.own.retain_primary_context(&mut context, self.device) }?;
        Ok(self.context.get_or_init(|| Handle(context)).0)
    }
}

impl Vendor for Cuda {
    type KernelState = KernelState;

    const SOURCE_FORMATS: &[&str] = &["cuda", "cu"];
    const BINARY_FORMATS: &[&str] = &["ptx", "cubin", "fatbin"];

    fn calls(&self) -> &family::sys::Driver {
        &self.driver.common
    }

    fn captures(&self) -> &Captures {
        &self.driver.captures
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    #[inline]
    fn enter(&self) -> Result<Option<c_int>> {
        let (context, mut current) = (self.context()?, null_mut());
        // SAFETY: the handle is written to a local.
        unsafe { self.driver.own.current_context(&mut current) }?;
        if current == context {
            return Ok(None);
        } else if current.is_null() && self.device == 0 {
            // To the CUDA runtime, a thread with no context is on the first device already.
            return self.select().map(|()| None);
        }
        // SAFETY: the context is retained.
        unsafe { self.driver.own.push_context(context) }?;
        // The driver's own stack remembers the previous one.
        Ok(Some(0))
    }

    fn select(&self) -> Result<()> {
        // SAFETY: the context is retained.
        Ok(unsafe { self.driver.own.set_context(self.context()?) }?)
    }

    fn leave(&self, _: c_int) -> Result<()> {
        // SAFETY: the handle is written to a temporary.
        Ok(unsafe { self.driver.own.pop_context(&mut null_mut()) }?)
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>> {
        compiler::compile(program, self.capability, self.driver.version.0)
    }

    unsafe fn load_module(&self, image: *const c_void) -> Result<Handle> {
        let (mut module, mut log) = (null_mut(), vec![0u8; 16 << 10]);
        let mut options = [sys::CU_JIT_ERROR_LOG_BUFFER, sys::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(log.len())];
        let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: `image` is trusted and aligned, and ends in NUL. Both lists have two entries, and
        // `log` has the size that the second states.
        match unsafe { self.driver.own.load_module(&mut module, image, 2, options, values) } {
            Ok(()) => Ok(Handle(module)),
            Err(failure) => {
                let failure = Error::from(failure);
                let message = format!("{}\n{}", failure.message(), text_in(&log));
                Err(Error::new(failure.kind().clone(), message.trim_end()))
            }
        }
    }

    #[inline]
    unsafe fn launch(
        &self,
        function: Handle,
        state: &KernelState,
        launch: &Launch<'_>,
        stream: Handle,
    ) -> Result<()> {
        // SAFETY: a `Vendor` is called with its device entered, and with a function and a stream of
        // its own that suit the launch.
        unsafe { super::launch::launch(self, function, state, launch, stream) }
    }

    unsafe fn copy_from_peer(
        &self,
        peer: &Self,
        from: *const c_void,
        to: *mut c_void,
        bytes: usize,
        stream: Handle,
    ) -> Result<()> {
        let (target, source) = (self.context()?, peer.context()?);
        // SAFETY: `to` is valid in our context, `target`, and `from` in the peer's, `source`.
        Ok(unsafe { self.driver.own.copy_between(to, target, from, source, bytes, stream.0) }?)
    }
}
