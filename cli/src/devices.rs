//! `packrt devices`.

use std::io::Write;

use packrt::{Device, Result, device};

use crate::mebibytes;

pub fn run(out: &mut impl Write) -> Result<()> {
    for kind in device::kinds() {
        match device::list(kind) {
            Ok(devices) => devices.into_iter().try_for_each(|device| describe(device, out))?,
            Err(absence) => writeln!(out, "{kind}: none ({})", absence.message())?,
        }
    }
    Ok(())
}

fn describe(device: Device, out: &mut impl Write) -> Result<()> {
    let info = device.info()?;
    writeln!(out, "{device}  {} ({:?})", info.name, info.class)?;
    let text = |text: &str| (!text.trim().is_empty()).then(|| text.trim().to_owned());
    let limit = |limit: usize| (limit != usize::MAX).then(|| limit.to_string());
    let rows = [
        ("platform", text(&format!("{} {}", info.platform, info.platform_version))),
        ("driver", text(&info.driver_version)),
        ("architecture", text(&info.architecture)),
        ("memory", info.total_memory.map(|bytes| format!("{:.0} MiB", mebibytes(bytes)))),
        ("memory kinds", Some(format!("{:?}", info.memory_kinds))),
        ("threads", device.is_host().then(|| packrt::parallel::thread_count().to_string())),
        ("multiprocessors", info.multiprocessors.map(|count| count.to_string())),
        ("threads per block", limit(info.max_threads_per_block)),
        ("largest block", limit(info.max_block[0]).map(|_| format!("{:?}", info.max_block))),
        ("largest grid", limit(info.max_grid[0]).map(|_| format!("{:?}", info.max_grid))),
        ("shared memory", limit(info.max_shared_memory)),
        ("warp size", info.warp_size.map(|size| size.to_string())),
        ("block registers", info.registers_per_block.map(|count| count.to_string())),
        ("clock rate", info.clock_rate_khz.map(|rate| format!("{} MHz", rate / 1000))),
        ("cache", info.l2_cache.map(|bytes| format!("{:.1} MiB", mebibytes(bytes)))),
    ];
    for (label, value) in rows {
        if let Some(value) = value {
            writeln!(out, "  {label:18} {value}")?;
        }
    }
    Ok(())
}
