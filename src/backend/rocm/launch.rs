//! Hands a launch to HIP.

use std::ptr::{null_mut, without_provenance_mut};

use smallvec::SmallVec;

use super::device::Driver;
use super::sys;
use crate::backend::cuda_family::{Handle, extents, narrow, with_addresses};
use crate::base::{Context, Result, ensure};
use crate::device::{KernelArgument, Launch};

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
    let sizes @ [[gx, gy, gz], [bx, by, bz]] = [extents(grid)?, extents(block)?];
    // The hardware counts threads on each axis, not blocks, and HIP 5 lets the product wrap round.
    ensure!(
        [(gx, bx), (gy, by), (gz, bz)]
            .iter()
            .all(|(blocks, size)| blocks.checked_mul(*size).is_some()),
        VALUE,
        "expected fewer than 2^32 threads on each axis, got a grid of {grid:?} blocks of {block:?}"
    );
    let shared = narrow(launch.shared_memory)?;

    if launch.cooperative {
        let calls =
            driver.cooperative.as_ref().map_err(Clone::clone).context(|| "a cooperative launch")?;
        // SAFETY: the launch suits `function`, so `addresses` has an entry for each parameter. The
        // driver copies them before it returns.
        return Ok(with_addresses(launch.arguments, |addresses| unsafe {
            calls.launch(function, gx, gy, gz, bx, by, bz, shared, stream, addresses)
        })?);
    }
    // One packed buffer is the only form that HIP 5 documents.
    let (mut parameters, mut len) = packed(launch.arguments);
    let mut extra = [
        without_provenance_mut(sys::HIP_LAUNCH_PARAM_BUFFER_POINTER),
        parameters.as_mut_ptr().cast(),
        without_provenance_mut(sys::HIP_LAUNCH_PARAM_BUFFER_SIZE),
        (&raw mut len).cast(),
        without_provenance_mut(sys::HIP_LAUNCH_PARAM_END),
    ];
    let arguments = [null_mut(), extra.as_mut_ptr()];
    // SAFETY: `parameters` packs `function`'s arguments in `len` bytes. `extra` points to those two
    // locals and has its end mark, and the driver copies them before it returns.
    Ok(unsafe { driver.common.launch_grid(function, sizes, shared, stream, arguments) }?)
}

/// A launch's arguments laid out like the fields of a C struct, and where the last one ends.
fn packed(arguments: &[KernelArgument]) -> (SmallVec<[u64; 24]>, usize) {
    let (mut words, mut len) = (SmallVec::from_elem(0, arguments.len()), 0usize);
    for argument in arguments {
        let (bits, size) = match *argument {
            KernelArgument::Buffer(address) | KernelArgument::TensorMap(address) => {
                (address.pointer().expose_provenance() as u64, 8)
            }
            KernelArgument::Bits32(bits) => (bits.into(), 4),
            KernelArgument::Bits64(bits) => (bits, 8),
        };
        let offset = len.next_multiple_of(size);
        words[offset / 8] |= bits << (offset % 8 * 8);
        len = offset + size;
    }
    (words, len)
}

#[cfg(test)]
mod tests {
    use super::*;
    use KernelArgument::{Bits32, Bits64};

    #[test]
    fn parameters_have_the_layout_of_a_c_struct() {
        let (words, len) = packed(&[Bits32(1), Bits64(2), Bits32(3), Bits32(4), Bits32(5)]);
        assert_eq!(bytemuck::cast_slice::<_, u32>(&words)[..len / 4], [1, 0, 2, 0, 3, 4, 5]);
    }
}
