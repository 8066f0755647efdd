//! Chooses among CUDA's three launch calls, and opts kernels in to what a launch needs.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Mutex;

use once_cell::race::OnceBool;
use smallvec::SmallVec;

use super::device::Cuda;
use super::sys::{self, LaunchAttribute, LaunchConfig};
use crate::backend::cuda_family::{Handle, extents, narrow, with_addresses};
use crate::base::SlowLock;
use crate::base::{Context, Result, ensure, locked};
use crate::device::Launch;

/// The most blocks that a cluster may have without opting in.
const PORTABLE_CLUSTER_SIZE: usize = 8;

#[derive(Default)]
pub(super) struct KernelState {
    /// The dynamic shared memory that the kernel may use. It only grows, as threads share it.
    shared_memory_limit: Mutex<c_int>,
    can_overlap: OnceBool,
}

/// # Safety
/// `device` is entered, `function` and `stream` are its own, and the launch suits the function.
#[inline]
pub(super) unsafe fn launch(
    device: &Cuda,
    function: Handle,
    state: &KernelState,
    launch: &Launch<'_>,
    stream: Handle,
) -> Result<()> {
    let Launch { cluster, cooperative, programmatic_dependency, has_required_block, .. } = *launch;
    if cluster.is_some()
        | cooperative
        | programmatic_dependency
        | has_required_block
        | (launch.shared_memory > 0)
    {
        // SAFETY: it has this function's contract.
        return unsafe { launch_special(device, function, state, launch, stream) };
    }
    // A launch is within the device's limits, which are 32-bit numbers.
    let sizes = [launch.grid, launch.block].map(|axes| axes.map(|n| n as u32));
    // SAFETY: the launch suits `function`, so `addresses` has an entry for each parameter. The
    // driver copies them before it returns.
    Ok(with_addresses(launch.arguments, |addresses| unsafe {
        device.driver.common.launch_grid(function.0, sizes, 0, stream.0, [addresses, null_mut()])
    })?)
}

/// # Safety
/// As for [`launch`].
#[inline(never)]
unsafe fn launch_special(
    device: &Cuda,
    function: Handle,
    state: &KernelState,
    launch: &Launch<'_>,
    stream: Handle,
) -> Result<()> {
    let (driver, Handle(stream)) = (device.driver, stream);
    let (mut grid, mut block) = (extents(launch.grid)?, extents(launch.block)?);
    let (shared_memory, mut attributes) = (narrow(launch.shared_memory)?, Attributes::new());
    add_attributes(&mut attributes, device, launch)?;
    // SAFETY: `function` is live, and its device is entered.
    if launch.programmatic_dependency && unsafe { can_overlap(device, function, state) }? {
        attributes
            .push(attribute(sys::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]));
    }
    if launch.has_required_block {
        // The kernel has both sizes compiled in, and its grid counts clusters.
        let cluster = extents(launch.cluster.unwrap_or([1; 3]))?;
        grid = [0, 1, 2].map(|axis| grid[axis] / cluster[axis]);
        block = [sys::CU_LAUNCH_KERNEL_REQUIRED_BLOCK_DIM, 1, 1];
    }
    // SAFETY: `function` is live, and its device is entered.
    unsafe { opt_in(device, function, state, launch) }?;
    let (function, [gx, gy, gz], [bx, by, bz]) = (function.0, grid, block);
    if attributes.is_empty() {
        // SAFETY: the launch suits `function`, so `addresses` has an entry for each parameter. The
        // driver copies them before it returns.
        return Ok(with_addresses(launch.arguments, |addresses| unsafe {
            let (shared, none) = (shared_memory, null_mut());
            match launch.cooperative {
                true => (driver.cooperative)
                    .launch(function, gx, gy, gz, bx, by, bz, shared, stream, addresses),
                false => (driver.common)
                    .launch(function, gx, gy, gz, bx, by, bz, shared, stream, addresses, none),
            }
        })?);
    }
    if launch.cooperative {
        attributes.push(attribute(sys::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &[1]));
    }
    let (attribute_count, attributes) = (narrow(attributes.len())?, attributes.as_mut_ptr());
    let config = LaunchConfig { grid, block, shared_memory, stream, attributes, attribute_count };
    let extended = driver.extended.as_ref().map_err(Clone::clone)?;
    // SAFETY: the launch suits `function`, and `config` counts its attributes. They are a local
    // that stays in place until the driver has copied them.
    Ok(with_addresses(launch.arguments, |addresses| unsafe {
        extended.launch(&config, function, addresses, null_mut())
    })?)
}

type Attributes = SmallVec<[LaunchAttribute; 4]>;

fn attribute(id: c_int, integers: &[u32]) -> LaunchAttribute {
    let mut value = [0; 16];
    value[..integers.len()].copy_from_slice(integers);
    LaunchAttribute { id, padding: 0, value }
}

/// What only the extended call can express. Hints that the device cannot take are left out.
fn add_attributes(attributes: &mut Attributes, device: &Cuda, launch: &Launch<'_>) -> Result<()> {
    if let Some(cluster) = launch.cluster.filter(|size| device.has_clusters || *size != [1; 3]) {
        let (name, architecture, grid) =
            (&device.info.name, &device.info.architecture, launch.grid);
        ensure!(
            device.has_clusters,
            UNSUPPORTED,
            "a cluster launch needs compute capability 9.0, but {name} has {architecture}"
        );
        let divides = |size: &[usize; 3]| (0..3).all(|axis| grid[axis] % size[axis] == 0);
        ensure!(
            divides(&cluster),
            VALUE,
            "expected a grid of whole {cluster:?} clusters, got {grid:?}"
        );
        if !launch.has_required_block {
            attributes
                .push(attribute(sys::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &extents(cluster)?));
        }

        let takes_preference = device.capability >= 100
            && device.driver.version >= (12, 8)
            && !launch.has_required_block;
        let nests = |size: &[usize; 3]| (0..3).all(|axis| size[axis].is_multiple_of(cluster[axis]));
        let usable = |size: &[usize; 3]| takes_preference && divides(size) && nests(size);
        if let Some(preferred) = launch.preferred_cluster.filter(usable) {
            let id = sys::CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION;
            attributes.push(attribute(id, &extents(preferred)?));
        }
    }
    Ok(())
}

/// Whether the kernel may start before the last has ended. Code for an older chip cannot wait for
/// that one, and a graph can hold such an overlap only from CUDA 12.3.
///
/// # Safety
/// `function` is live, and its device is entered.
unsafe fn can_overlap(device: &Cuda, function: Handle, state: &KernelState) -> Result<bool> {
    state.can_overlap.get_or_try_init(|| {
        let (id, mut built_for) = (sys::CU_FUNC_ATTRIBUTE_PTX_VERSION, 0);
        // SAFETY: `function` is live, and the driver writes one integer to a local.
        unsafe { device.driver.common.function_attribute(&mut built_for, id, function.0) }?;
        Ok(built_for >= 90 && device.capability >= 90 && device.driver.version >= (12, 3))
    })
}

/// Raises the kernel's limits on dynamic shared memory and on cluster size, where needed.
///
/// # Safety
/// `function` is live, and its device is entered.
unsafe fn opt_in(
    device: &Cuda,
    function: Handle,
    state: &KernelState,
    launch: &Launch<'_>,
) -> Result<()> {
    // SAFETY: `function` is live and its device entered, and the driver checks both integers.
    let set =
        |id, value| unsafe { device.driver.own.set_function_attribute(function.0, id, value) };
    if launch.shared_memory > 0 {
        let (id, bytes) =
            (sys::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, narrow(launch.shared_memory)?);
        let mut limit = locked(&state.shared_memory_limit);
        if bytes > *limit {
            // Two handles may name one function, and the smaller request must not land last.
            static RAISING: SlowLock = SlowLock::new();
            let _alone = RAISING.lock();
            // The default depends on the kernel's static shared memory, so the driver is asked.
            // SAFETY: `function` is live, and the driver writes one integer to the locked `limit`.
            unsafe { device.driver.common.function_attribute(&mut *limit, id, function.0) }?;
            if bytes > *limit {
                set(id, bytes).context(|| format!("asking for {bytes} bytes of shared memory"))?;
                *limit = bytes;
            }
        }
    }
    let blocks = |size: [usize; 3]| size.into_iter().fold(1, usize::saturating_mul);
    let largest =
        [launch.cluster, launch.preferred_cluster].into_iter().flatten().map(blocks).max();
    if device.has_clusters && largest > Some(PORTABLE_CLUSTER_SIZE) {
        set(sys::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
    }
    Ok(())
}
