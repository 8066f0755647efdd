use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;

use super::{compiler, error, sys};
use crate::backend::cuda_family::{
    self as family, Attributes, Captures, Gpu, Handle, Interface, Library, Vendor, text_in,
};
use crate::backend::installations;
use crate::base::{Context, DeviceKind, Result};
use crate::device::{Backend, DeviceApi, DeviceInfo, Launch, Program};

static INTERFACE: Interface = Interface {
    title: "the HIP runtime",
    variable: "PACKRT_HIP_LIBRARY",
    prefix: "hip",
    out_of_memory: Some(family::sys::OUT_OF_MEMORY),
    status_name: error::driver_status,
};

const ATTRIBUTES: Attributes = Attributes {
    max_threads_per_block: sys::hipDeviceAttributeMaxThreadsPerBlock,
    max_block: [
        sys::hipDeviceAttributeMaxBlockDimX,
        sys::hipDeviceAttributeMaxBlockDimY,
        sys::hipDeviceAttributeMaxBlockDimZ,
    ],
    max_grid: [
        sys::hipDeviceAttributeMaxGridDimX,
        sys::hipDeviceAttributeMaxGridDimY,
        sys::hipDeviceAttributeMaxGridDimZ,
    ],
    max_shared_memory: sys::hipDeviceAttributeMaxSharedMemoryPerBlock,
    registers_per_block: sys::hipDeviceAttributeMaxRegistersPerBlock,
    warp_size: sys::hipDeviceAttributeWarpSize,
    multiprocessors: sys::hipDeviceAttributeMultiprocessorCount,
    clock_rate: sys::hipDeviceAttributeClockRate,
    l2_cache: sys::hipDeviceAttributeL2CacheSize,
    integrated: sys::hipDeviceAttributeIntegrated,
};

pub(super) struct Driver {
    pub(super) common: family::sys::Driver,
    pub(super) cooperative: Result<family::sys::Cooperative>,
    captures: Captures,
    own: sys::Driver,
    library: &'static Library,
    version: Version,
}

#[derive(Clone, Copy)]
pub(super) struct Version {
    pub(super) major: c_int,
    pub(super) minor: c_int,
}

struct Hip {
    driver: &'static Driver,
    info: DeviceInfo,
    device: c_int,
    /// The architecture with its features, such as `gfx90a:sramecc+:xnack-`.
    target: String,
}

pub(crate) const BACKEND: Backend =
    Backend { kind: DeviceKind::ROCM, discover, cuda_like: Gpu::<Hip>::cuda_like };

/// The runtime that the process has loaded, or that PyTorch will load. A second one beside it would
/// know nothing of the first's streams and memory.
fn applications_runtime() -> Option<PathBuf> {
    installations::loaded("libamdhip64").or_else(|| {
        let site = installations::own_python_site()?;
        let folders = ["torch/lib", "_rocm_sdk_core/lib"].map(|folder| site.join(folder));
        folders.iter().flat_map(|folder| installations::entries(folder, "libamdhip64")).next()
    })
}

fn discover() -> Result<Vec<Box<dyn DeviceApi>>> {
    let names = match cfg!(windows) {
        true => ["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"],
        false => ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
    };
    let candidates =
        applications_runtime().into_iter().chain(super::candidates(&names.map(String::from)));
    let library = Library::open(&INTERFACE, candidates.collect())?;
    let (common, own) = (family::sys::Driver::bind(library)?, sys::Driver::bind(library)?);
    let found = family::identify(&common, &ATTRIBUTES).context(|| "HIP found no usable device")?;
    let (mut runtime_version, mut driver_version) = (0, 0);
    // SAFETY: both versions are written to locals.
    unsafe {
        own.runtime_version(&mut runtime_version)?;
        common.driver_version(&mut driver_version)?;
    }
    let version =
        Version { major: runtime_version / 10_000_000, minor: runtime_version / 100_000 % 100 };
    let cooperative = family::sys::Cooperative::bind(library);
    // Earlier releases drop an object while an executable, or a launch of one, still needs it.
    let captures = Captures::bind(library, (version.major, version.minor) >= (6, 4));
    let driver =
        &*Box::leak(Box::new(Driver { common, cooperative, captures, own, library, version }));
    let complete = |(device, mut info): (c_int, DeviceInfo)| {
        let target = target_of(library, device)?;
        info.platform = "HIP".into();
        info.platform_version = format!("{}.{}", version.major, version.minor);
        info.driver_version = driver_version.to_string();
        info.architecture = target.split(':').next().unwrap_or_default().into();
        Ok(Gpu::boxed(Hip { driver, info, device, target }))
    };
    found.into_iter().map(complete).collect()
}

/// HIP 6 changed the layout of the properties, and gave the new layout a new symbol.
fn target_of(library: &'static Library, device: c_int) -> Result<String> {
    if let Ok(calls) = sys::Describe6::bind(library) {
        let mut properties = sys::Properties6::default();
        // SAFETY: the structure has the layout that this symbol writes.
        unsafe { calls.properties(&mut properties, device) }?;
        return Ok(text_in(&properties.architecture));
    }
    let (calls, mut properties) = (sys::Describe5::bind(library)?, sys::Properties5::default());
    // SAFETY: `Properties5` has the older layout, which the symbol without a suffix writes.
    unsafe { calls.properties(&mut properties, device) }?;
    Ok(text_in(&properties.architecture))
}

impl Vendor for Hip {
    type KernelState = ();

    const SOURCE_FORMATS: &[&str] = &["hip"];
    const BINARY_FORMATS: &[&str] = &["hsaco"];

    fn calls(&self) -> &family::sys::Driver {
        &self.driver.common
    }

    fn captures(&self) -> &Captures {
        &self.driver.captures
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn enter(&self) -> Result<Option<c_int>> {
        let mut current = 0;
        // SAFETY: the number is written to a local.
        unsafe { self.driver.own.current_device(&mut current) }?;
        if current == self.device {
            return Ok(None);
        }
        self.select().map(|()| Some(current))
    }

    fn select(&self) -> Result<()> {
        self.leave(self.device)
    }

    fn leave(&self, previous: c_int) -> Result<()> {
        // SAFETY: the call takes no pointer.
        Ok(unsafe { self.driver.own.set_device(previous) }?)
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>> {
        compiler::compile(program, &self.target, self.driver.version, self.driver.library)
    }

    unsafe fn load_module(&self, image: *const c_void) -> Result<Handle> {
        let mut module = null_mut();
        // SAFETY: `image` is a trusted, aligned code object that outlives the module, as HIP needs.
        unsafe { self.driver.own.load_module(&mut module, image) }
            .context(|| format!("loading code for {}", self.target))?;
        Ok(Handle(module))
    }

    unsafe fn launch(
        &self,
        function: Handle,
        (): &(),
        launch: &Launch<'_>,
        stream: Handle,
    ) -> Result<()> {
        // SAFETY: `function` and `stream` are this entered device's, and the launch suits them.
        unsafe { super::launch::launch(self.driver, function, launch, stream) }
    }

    unsafe fn copy_from_peer(
        &self,
        peer: &Self,
        from: *const c_void,
        to: *mut c_void,
        bytes: usize,
        stream: Handle,
    ) -> Result<()> {
        let (target, source) = (self.device, peer.device);
        // SAFETY: both ranges are valid; `to` and `stream` are `target`'s, `from` is `source`'s.
        Ok(unsafe { self.driver.own.copy_between(to, target, from, source, bytes, stream.0) }?)
    }
}
