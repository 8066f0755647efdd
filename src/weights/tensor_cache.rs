//! The shards of TVM's tensor cache: raw bytes, which a JSON index describes.

use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use serde::Deserialize;

use super::checksum::{Checked, Checksum};
use super::record;
use super::source::{Contents, first_bytes};
use crate::base::json::Name;
use crate::base::mistaken::Mistaken;
use crate::base::{Context, DataType, Device, Reader, Result, Source, ensure, fail};
use crate::device::pool::Purpose;
use crate::tensor::{Tensor, layout};

/// More threads would only wait for the disk, or for the system to hand out pages.
const MOST_READERS: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Shard {
    pub(super) data_path: Name,
    format: Name,
    nbytes: usize,
    records: Vec<Record>,
    md5sum: Option<Name>,
    /// `packrt-compile` adds this, which is far quicker to check.
    #[serde(rename = "xxh3_64")]
    xxh3: Option<Name>,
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

/// Reads each shard from its path, several at a time. The error is that of the first that failed.
pub(super) fn read(shards: &[(&Shard, PathBuf)], contents: &mut Contents<'_>) -> Result<()> {
    let (next, place) = (AtomicUsize::new(0), contents.place);
    let take_turns = || {
        let mut done = Vec::new();
        while let at = next.fetch_add(1, Relaxed)
            && let Some((shard, path)) = shards.get(at)
        {
            let outcome = place.read(path, |file, len| shard.read(file, len));
            if outcome.is_err() {
                next.store(shards.len(), Relaxed);
            }
            done.push((at, outcome.context(|| &*shard.data_path)));
        }
        done
    };
    let readers = thread::available_parallelism().map_or(1, usize::from);
    let mut outcomes = thread::scope(|scope| {
        // If a thread cannot be started, the others do its share.
        let start = |_| thread::Builder::new().spawn_scoped(scope, take_turns).ok();
        let others: Vec<_> =
            (1..readers.min(MOST_READERS).min(shards.len())).filter_map(start).collect();
        let mut outcomes = take_turns();
        for other in others {
            outcomes.extend(other.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        outcomes
    });
    outcomes.sort_by_key(|(at, _)| *at);
    for (at, outcome) in outcomes {
        let (named, stamp) = outcome?;
        contents.named.extend(named);
        contents.shards.extend(stamp.map(|stamp| (shards[at].1.clone(), stamp)));
    }
    Ok(())
}

impl Shard {
    fn read(&self, file: &mut dyn Source, len: u64) -> Result<Vec<(String, Tensor)>> {
        let (format, expected) = (&*self.format, self.nbytes);
        ensure!(
            format == "raw-shard",
            UNSUPPORTED,
            "expected the format raw-shard, got {format:?}"
        );
        if len != expected as u64 {
            let found = Mistaken::recognise(&first_bytes(file)?);
            let what = found.map(|it| format!(": {}", it.as_weights())).unwrap_or_default();
            fail!(VALUE, "expected {expected} bytes, found {len}{what}");
        }
        let checksum = self.xxh3.as_deref().map(Checksum::Xxh3);
        let mut file = Checked::new(file, checksum.or(self.md5sum.as_deref().map(Checksum::Md5)));
        let (mut records, mut named) = (Vec::from_iter(&self.records), Vec::new());
        records.sort_by_key(|entry| entry.byte_offset);
        // Records that overlap could claim far more memory than the shard's size.
        let mut unclaimed = expected;
        for entry in records {
            let (name, offset, bytes) = (&*entry.name, entry.byte_offset, entry.nbytes);
            let fits = bytes <= unclaimed && offset <= expected - bytes;
            ensure!(
                fits,
                VALUE,
                "`{name}`: {bytes} bytes at offset {offset} do not fit in the shard's {expected}"
            );
            unclaimed -= bytes;
            file.move_to(offset as u64)?;
            let tensor = read_record(&mut file, entry).context(|| format!("`{name}`"))?;
            named.push((name.to_owned(), tensor));
        }
        file.verify(len).map(|()| named)
    }
}

fn read_record(file: &mut Checked<'_>, entry: &Record) -> Result<Tensor> {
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
    let tensor = record::read_data(&mut Reader::new(file, bytes as u64), shape, stored)?;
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
