//! From a path as people give it to the tensors in its files.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use super::place::Place;
use super::{index, params, safetensors};
use crate::base::file::{self, Stamp};
use crate::base::mistaken::{Mistaken, START_BYTES};
use crate::base::{Context, Reader, Result, Source, fail};
use crate::tensor::Tensor;

/// What has been read so far.
#[derive(Default)]
pub(super) struct Contents<'a> {
    pub(super) place: Place<'a>,
    pub(super) named: Vec<(String, Tensor)>,
    pub(super) metadata: BTreeMap<String, String>,

    /// The files of a set, none of which may be replaced before the last has been read.
    pub(super) shards: Vec<(PathBuf, Stamp)>,
}

impl Contents<'_> {
    /// Reads one of several files.
    pub(super) fn read_shard(
        &mut self,
        path: &Path,
        read: impl FnOnce(&mut Self, &mut dyn Source, u64) -> Result<()>,
    ) -> Result<()> {
        let ((), stamp) = self.place.read(path, |file, len| read(self, file, len))?;
        self.shards.extend(stamp.map(|stamp| (path.to_owned(), stamp)));
        Ok(())
    }

    /// Reads a file that holds tensors itself. The content decides the format.
    pub(super) fn read_tensors(&mut self, mut file: &mut dyn Source, len: u64) -> Result<()> {
        let start = first_bytes(file)?;
        let mut buffered = BufReader::new(&mut file);
        let reader = &mut Reader::new(&mut buffered, len);
        // Safetensors has a length and then JSON; `.params` has zero in that place.
        if start.get(8) == Some(&b'{') {
            safetensors::read(reader, self)
        } else if let Some(found) = Mistaken::recognise(&start) {
            fail!(VALUE, "expected a .params, safetensors or .npz file, got {}", found.as_weights())
        } else if start.starts_with(b"PK") {
            #[cfg(feature = "npz")]
            return super::npz::read(file, len, &mut self.named);
            #[cfg(not(feature = "npz"))]
            fail!(UNSUPPORTED, "it is an .npz file; build packrt with the cargo feature `npz`")
        } else {
            self.named.extend(params::read(reader)?);
            Ok(())
        }
    }
}

pub(super) fn first_bytes(file: &mut dyn Source) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    file.take(START_BYTES).read_to_end(&mut start)?;
    file.rewind()?;
    Ok(start)
}

fn is_json(place: Place<'_>, path: &Path) -> Result<bool> {
    let (start, _) = place.read(path, |file, _| first_bytes(file))?;
    let looks_so =
        start.trim_ascii_start().starts_with(b"{") && start.len() > 8 && !start.contains(&0);
    let is_named_so = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    Ok(looks_so || is_named_so && Mistaken::recognise(&start).is_none())
}

pub(super) fn read<'a>(place: Place<'a>, path: &Path) -> Result<Contents<'a>> {
    let mut contents = Contents { place, ..Contents::default() };
    let files = match place.list(path)? {
        Some(names) => choose_in(path, names)?,
        None => vec![path.to_owned()],
    };
    for chosen in &files {
        let mut read = || match is_json(place, chosen)? {
            true => {
                contents.read_shard(chosen, |contents, file, _| index::read(chosen, file, contents))
            }
            false if files.len() > 1 => contents.read_shard(chosen, Contents::read_tensors),
            false => place.read(chosen, |file, len| contents.read_tensors(file, len)).map(drop),
        };
        match chosen.file_name().filter(|_| chosen != path) {
            Some(name) => read().context(|| name.display()),
            None => read(),
        }?;
    }
    for (shard, stamp) in &contents.shards {
        let now = fs::metadata(shard).map(|metadata| Stamp::of(&metadata));
        file::expect_same(now.ok() == Some(*stamp)).context(|| shard.display())?;
    }
    Ok(contents)
}

/// The files that a folder's weights are read from.
fn choose_in(folder: &Path, mut names: Vec<String>) -> Result<Vec<PathBuf>> {
    /// The first that any name fits decides. One that starts with a dot is an ending.
    const PREFERRED: [&str; 10] = [
        "tensor-cache.json",
        // Its name before TVM 0.22.
        "ndarray-cache.json",
        "model.safetensors.index.json",
        "model.safetensors",
        ".safetensors.index.json",
        ".safetensors",
        ".params",
        ".npz",
        // These get an error that says what to do.
        "pytorch_model.bin.index.json",
        "pytorch_model.bin",
    ];
    // Hidden files are unfinished saves, or what macOS keeps beside each file.
    names.retain(|name| !name.starts_with('.'));
    names.sort_unstable();
    for wanted in PREFERRED {
        let fits = |name: &&String| match name.to_ascii_lowercase().strip_suffix(wanted) {
            Some(stem) => stem.is_empty() || wanted.starts_with('.'),
            None => false,
        };
        let found: Vec<_> = names.iter().filter(fits).collect();
        let is_whole = match found[..] {
            [] => continue,
            [only] if !only.contains("-of-") => true,
            _ => (1..)
                .zip(&found)
                .all(|(number, name)| is_shard(name, found[0], number, found.len())),
        };
        if !is_whole {
            fail!(
                VALUE,
                "expected one file of weights or a full set of shards, found {found:?}; name the one to load"
            );
        }
        return Ok(found.into_iter().map(|name| folder.join(name)).collect());
    }
    fail!(IO, "the folder has no tensor-cache.json, and no safetensors, .params or .npz file")
}

/// Whether `name` is like `model-00002-of-00003.safetensors`, with the stem of `first`.
fn is_shard(name: &str, first: &str, number: usize, count: usize) -> bool {
    fn parts(name: &str) -> Option<(&str, usize, usize)> {
        let (start, count) = name.rsplit_once('.')?.0.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        Some((stem, number.parse().ok()?, count.parse().ok()?))
    }
    parts(first).is_some_and(|(stem, ..)| parts(name) == Some((stem, number, count)))
}
