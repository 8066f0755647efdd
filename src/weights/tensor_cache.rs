//! The shards of TVM's tensor cache: raw bytes, which a JSON index describes.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use serde::Deserialize;

use super::record;
use crate::base::json::Name;
use crate::base::{Context, DataType, Device, Reader, Result, ensure, fail};
use crate::device::pool::Purpose;
use crate::tensor::{Tensor, layout};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Shard {
    pub(super) data_path: Name,
    format: Name,
    nbytes: usize,
    records: Vec<Record>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    name: Name,
    shape: Vec<usize>,
    dtype: Name,
    format: Name,
    byte_offset: usize,
    nbytes: usize,
}

impl Shard {
    pub(super) fn read(
        &self,
        mut file: &File,
        len: u64,
        named: &mut Vec<(String, Tensor)>,
    ) -> Result<()> {
        let (format, expected) = (&*self.format, self.nbytes);
        ensure!(
            format == "raw-shard",
            UNSUPPORTED,
            "expected the format raw-shard, got {format:?}"
        );
        ensure!(len == expected as u64, VALUE, "expected {expected} bytes, found {len}");
        // Records that overlap could claim far more memory than the shard's size.
        let mut unclaimed = expected;
        for entry in &self.records {
            let (name, offset, bytes) = (&*entry.name, entry.byte_offset, entry.nbytes);
            let fits = bytes <= unclaimed && offset <= expected - bytes;
            ensure!(
                fits,
                VALUE,
                "`{name}`: {bytes} bytes at offset {offset} do not fit in the shard's {expected}"
            );
            unclaimed -= bytes;
            file.seek(SeekFrom::Start(offset as u64))?;
            named
                .push((name.to_owned(), read_record(file, entry).context(|| format!("`{name}`"))?));
        }
        Ok(())
    }
}

fn read_record(mut file: &File, entry: &Record) -> Result<Tensor> {
    let (shape, dtype, bytes) = (&entry.shape, entry.dtype.parse()?, entry.nbytes);
    let stored = match &*entry.format {
        // The writer puts this label on tensors of every type, but only narrows float32.
        "f32-to-bf16" if dtype == DataType::F32 => DataType::BF16,
        "f32-to-bf16" | "raw" => dtype,
        other => fail!(UNSUPPORTED, "expected the format raw or f32-to-bf16, got {other:?}"),
    };
    let expected = layout::byte_len(shape, stored)?;
    ensure!(
        bytes == expected,
        VALUE,
        "the shape {shape:?} needs {expected} bytes of {stored}, but the index states {bytes}"
    );
    let tensor = record::read_data(&mut Reader::new(&mut file, bytes as u64), shape, stored)?;
    if stored == dtype {
        return Ok(tensor);
    }
    let widened = Tensor::allocate(shape, dtype, Device::CPU, Purpose::Lasting)?;
    for (wide, narrow) in
        widened.write::<f32>()?.iter_mut().zip(tensor.read::<half::bf16>()?.iter())
    {
        *wide = f32::from_bits(u32::from(narrow.to_bits()) << 16);
    }
    Ok(widened)
}
