//! NumPy's `.npz` files: a zip archive with a `.npy` file for each array.

use std::io::BufReader;

use zip::ZipArchive;

use super::npy;
use crate::base::{Context, Result, Source, error};
use crate::device::pool::Purpose;
use crate::tensor::Tensor;

/// Deflate shrinks nothing further than this.
const BEST_RATIO: u64 = 1032;

pub(super) fn read(
    file: &mut dyn Source,
    len: u64,
    named: &mut Vec<(String, Tensor)>,
) -> Result<()> {
    let damaged = |cause| error!(VALUE, "expected an .npz archive: {cause}");
    // Members may overlap, so together they are held to what the archive's size allows.
    let mut budget = len.saturating_mul(BEST_RATIO);
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    for position in 0..archive.len() {
        let mut member = archive.by_index(position).map_err(damaged)?;
        let path = String::from_utf8_lossy(member.name_raw()).into_owned();
        if path.ends_with('/') {
            continue;
        }
        let (name, most) = (path.strip_suffix(".npy").unwrap_or(&path), member.size().min(budget));
        budget -= most;
        let tensor = npy::read_for(&mut member, None, most, Purpose::Lasting);
        named.push((name.to_owned(), tensor.context(|| format!("`{name}`"))?));
    }
    Ok(())
}
