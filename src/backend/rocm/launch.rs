//! Hands a launch to HIP.

use std::ptr::{null_mut, without_provenance_mut};

use super::device::Driver;
use super::sys;
use crate::backend::cuda_family::{Handle, Parameters, extents, narrow};
use crate::base::{Context, Result, ensure};
use crate::device::Launch;

/// # Safety
/// `function` and `stream` are the current device's, and the launch suits the function.
pub(super) unsafe fn launch(
    driver: &Driver,
    Handle(function): Handle,
    launch: &Launch<'_>,
    Handle(stream): Handle,
) -> Result<()> {
    let Launch { grid, block, .. } = *launch;
    let cluster = launch.cluster.unwrap_or([1; 3]);
    ensure!(
        cluster == [1; 3],
        UNSUPPORTED,
        "ROCm has no cluster launch, but it asks for {cluster:?}"
    );
    let ([gx, gy, gz], [bx, by, bz]) = (extents(grid)?, extents(block)?);
    // The hardware counts threads on each axis, not blocks, and HIP 5 lets the product wrap round.
    ensure!(
        [(gx, bx), (gy, by), (gz, bz)]
            .iter()
            .all(|(blocks, size)| blocks.checked_mul(*size).is_some()),
        VALUE,
        "expected fewer than 2^32 threads on each axis, got a grid of {grid:?} blocks of {block:?}"
    );
    let (mut parameters, shared) =
        (Parameters::new(launch.arguments), narrow(launch.shared_memory)?);

    if launch.cooperative {
        let calls =
            driver.cooperative.as_ref().map_err(Clone::clone).context(|| "a cooperative launch")?;
        let mut addresses = parameters.addresses();
        // SAFETY: the launch suits `function`, so `addresses` has an entry for each parameter. The
        // driver copies them out of `parameters` before it returns.
        return Ok(unsafe {
            calls.launch(function, gx, gy, gz, bx, by, bz, shared, stream, addresses.as_mut_ptr())
        }?);
    }
    // One packed buffer is the only form that HIP 5 documents.
    let mut len = parameters.len;
    let mut extra = [
        without_provenance_mut(sys::HIP_LAUNCH_PARAM_BUFFER_POINTER),
        parameters.as_mut_ptr(),
        without_provenance_mut(sys::HIP_LAUNCH_PARAM_BUFFER_SIZE),
        (&raw mut len).cast(),
        without_provenance_mut(sys::HIP_LAUNCH_PARAM_END),
    ];
    // SAFETY: `parameters` packs `function`'s arguments in `len` bytes. `extra` points to those two
    // locals and has its end mark, and the driver copies them before it returns.
    Ok(unsafe {
        driver.common.launch(
            function,
            gx,
            gy,
            gz,
            bx,
            by,
            bz,
            shared,
            stream,
            null_mut(),
            extra.as_mut_ptr(),
        )
    }?)
}
