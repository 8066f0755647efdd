//! Chooses among CUDA's three launch calls, and opts kernels in to what a launch needs.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Mutex;

use smallvec::SmallVec;

use super::device::Cuda;
use super::sys::{self, LaunchAttribute, LaunchConfig};
use crate::backend::cuda_family::{Handle, Parameters, extents, narrow};
use crate::base::SlowLock;
use crate::base::{Context, Result, ensure, locked};
use crate::device::Launch;

/// The most blocks that a cluster may have without opting in.
const PORTABLE_CLUSTER_SIZE: usize = 8;

#[derive(Default)]
pub(super) struct KernelState {
    /// The dynamic shared memory that the kernel may use. It only grows, as threads share it.
    shared_memory_limit: Mutex<c_int>,
}

/// # Safety
/// `device` is entered, `function` and `stream` are its own, and the launch suits the function.
pub(super) unsafe fn launch(
    device: &Cuda,
    function: Handle,
    state: &KernelState,
    launch: &Launch<'_>,
    stream: Handle,
) -> Result<()> {
    let (grid @ [gx, gy, gz], block @ [bx, by, bz]) =
        (extents(launch.grid)?, extents(launch.block)?);
    let (driver, shared_memory) = (device.driver, narrow(launch.shared_memory)?);
    let mut attributes = attributes(device, launch)?;
    // SAFETY: `function` is a live one of `device`, which our caller has entered.
    unsafe { opt_in(device, function, state, launch) }?;

    let mut parameters = Parameters::new(launch.arguments);
    let mut addresses = parameters.addresses();
    let (function, stream, addresses) = (function.0, stream.0, addresses.as_mut_ptr());
    if attributes.is_empty() {
        // SAFETY: `addresses` has an entry for each of `function`'s parameters. They point into
        // `parameters`, which the driver copies before it returns.
        return Ok(unsafe {
            match launch.cooperative {
                true => driver.cooperative.launch(
                    function,
                    gx,
                    gy,
                    gz,
                    bx,
                    by,
                    bz,
                    shared_memory,
                    stream,
                    addresses,
                ),
                false => driver.common.launch(
                    function,
                    gx,
                    gy,
                    gz,
                    bx,
                    by,
                    bz,
                    shared_memory,
                    stream,
                    addresses,
                    null_mut(),
                ),
            }
        }?);
    }
    if launch.cooperative {
        attributes.push(attribute(sys::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &[1]));
    }
    let (attribute_count, attributes) = (narrow(attributes.len())?, attributes.as_mut_ptr());
    let config = LaunchConfig { grid, block, shared_memory, stream, attributes, attribute_count };
    let extended = driver.extended.as_ref().map_err(Clone::clone)?;
    // SAFETY: the launch suits `function`, and `config` counts its attributes. They and
    // `parameters` are locals that stay in place until the driver has copied them.
    Ok(unsafe { extended.launch(&config, function, addresses, null_mut()) }?)
}

fn attribute(id: c_int, integers: &[u32]) -> LaunchAttribute {
    let mut value = [0; 16];
    value[..integers.len()].copy_from_slice(integers);
    LaunchAttribute { id, padding: 0, value }
}

/// What only the extended call can express. Hints that the device cannot take are left out.
fn attributes(device: &Cuda, launch: &Launch<'_>) -> Result<SmallVec<[LaunchAttribute; 4]>> {
    let mut attributes = SmallVec::new();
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
        attributes.push(attribute(sys::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &extents(cluster)?));

        let takes_preference = device.capability >= 100 && device.driver.version >= (12, 8);
        let nests = |size: &[usize; 3]| (0..3).all(|axis| size[axis].is_multiple_of(cluster[axis]));
        let usable = |size: &[usize; 3]| takes_preference && divides(size) && nests(size);
        if let Some(preferred) = launch.preferred_cluster.filter(usable) {
            let id = sys::CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION;
            attributes.push(attribute(id, &extents(preferred)?));
        }
    }
    if launch.programmatic_dependency && device.capability >= 90 {
        attributes
            .push(attribute(sys::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]));
    }
    Ok(attributes)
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
