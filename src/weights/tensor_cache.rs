//! TVM's tensor cache: a JSON index beside shards of raw bytes.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::{Component, Path};

use serde_json::Value as Json;

use super::record;
use crate::base::file::{self, JsonExt};
use crate::base::{Context, DataType, Device, Reader, Result, ensure, error, fail};
use crate::device::pool::Purpose;
use crate::tensor::{Tensor, layout};

/// The second is the name that TVM used before 0.22.
const INDEX_NAMES: [&str; 2] = ["tensor-cache.json", "ndarray-cache.json"];

/// Reads the cache whose folder or index is `path`.
pub(crate) fn read(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let index = match path.is_dir() {
        true => INDEX_NAMES.map(|name| path.join(name)).into_iter().find(|index| index.exists()),
        false => Some(path.to_owned()),
    };
    let index = index.ok_or_else(|| error!(IO, "the folder has no {}", INDEX_NAMES[0]))?;
    let (mut named, mut seen) = (Vec::new(), foldhash::HashSet::default());
    for shard in file::read_json(&index)?.list_at("records")? {
        let name = shard.text_at("dataPath")?;
        let inside = Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside, VALUE, "expected a shard inside the cache's folder, got {name:?}");
        // A shard that was listed again and again could fill memory. Two links to one file are
        // allowed, as model hubs store equal shards once.
        let path = index.with_file_name(name);
        let folder = path.with_file_name(".").canonicalize().context(|| name)?;
        let is_new = seen.insert((folder, path.file_name().map(ToOwned::to_owned)));
        ensure!(is_new, VALUE, "the shard {name:?} is listed twice");
        read_shard(&path, shard, &mut named).context(|| name)?;
    }
    Ok(named)
}

fn read_shard(path: &Path, shard: &Json, named: &mut Vec<(String, Tensor)>) -> Result<()> {
    let (format, expected) = (shard.text_at("format")?, shard.size_at("nbytes")?);
    ensure!(format == "raw-shard", UNSUPPORTED, "expected the format raw-shard, got {format:?}");
    let (mut file, len) = file::open(path)?;
    ensure!(len == expected as u64, VALUE, "expected {expected} bytes, found {len}");
    // Records that overlap could claim far more memory than the shard's size.
    let mut unclaimed = expected;
    for entry in shard.list_at("records")? {
        let name = entry.text_at("name")?;
        let (offset, bytes) = (entry.size_at("byteOffset")?, entry.size_at("nbytes")?);
        let fits = bytes <= unclaimed && offset <= expected - bytes;
        ensure!(
            fits,
            VALUE,
            "`{name}`: {bytes} bytes at offset {offset} do not fit in the shard's {expected}"
        );
        unclaimed -= bytes;
        file.seek(SeekFrom::Start(offset as u64))?;
        named.push((
            name.to_owned(),
            read_record(&mut file, bytes, entry).context(|| format!("`{name}`"))?,
        ));
    }
    Ok(())
}

fn read_record(file: &mut File, bytes: usize, entry: &Json) -> Result<Tensor> {
    let (shape, dtype) = (entry.field("shape")?.sizes("shape")?, entry.text_at("dtype")?.parse()?);
    let stored = match entry.text_at("format")? {
        // The writer puts this label on tensors of every type, but only narrows float32.
        "f32-to-bf16" if dtype == DataType::F32 => DataType::BF16,
        "f32-to-bf16" | "raw" => dtype,
        other => fail!(UNSUPPORTED, "expected the format raw or f32-to-bf16, got {other:?}"),
    };
    let expected = layout::byte_len(&shape, stored)?;
    ensure!(
        bytes == expected,
        VALUE,
        "the shape {shape:?} needs {expected} bytes of {stored}, but the index states {bytes}"
    );
    let tensor = record::read_data(&mut Reader::new(file, bytes as u64), &shape, stored)?;
    if stored == dtype {
        return Ok(tensor);
    }
    let widened = Tensor::allocate(&shape, dtype, Device::CPU, Purpose::Lasting)?;
    for (wide, narrow) in
        widened.write::<f32>()?.iter_mut().zip(tensor.read::<half::bf16>()?.iter())
    {
        *wide = f32::from_bits(u32::from(narrow.to_bits()) << 16);
    }
    Ok(widened)
}
