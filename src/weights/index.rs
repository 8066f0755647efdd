//! JSON files that list shards: TVM's tensor cache, and Hugging Face's index of safetensors files.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::source::Contents;
use super::tensor_cache::{self, Shard};
use crate::base::json::{self, Name};
use crate::base::{Context, FastSet, Result, Source, ensure, fail};

#[derive(Deserialize)]
struct Index {
    records: Option<Vec<Shard>>,
    /// Each tensor's file.
    weight_map: Option<BTreeMap<Name, Name>>,
}

pub(super) fn read(index: &Path, file: &mut dyn Source, contents: &mut Contents<'_>) -> Result<()> {
    let (mut seen, place) = (FastSet::default(), contents.place);
    let mut locate = |name: &str| -> Result<PathBuf> {
        let inside = Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside, VALUE, "expected a shard inside the index's folder, got {name:?}");
        // A shard that was listed again and again could fill memory. Two links to one file are
        // allowed, as model hubs store equal shards once.
        let path = index.with_file_name(name);
        let folder = place.folder_of(&path).context(|| name)?;
        let is_new = seen.insert((folder, path.file_name().map(ToOwned::to_owned)));
        ensure!(is_new, VALUE, "the shard {name:?} is listed twice");
        Ok(path)
    };
    match json::read_from(file)? {
        Index { records: Some(shards), .. } => {
            let located = shards.iter().map(|shard| Ok((shard, locate(&shard.data_path)?)));
            tensor_cache::read(&located.collect::<Result<Vec<_>>>()?, contents)
        }
        Index { weight_map: Some(homes), .. } => {
            let mut shards = BTreeMap::<&str, FastSet<&str>>::new();
            for (tensor, shard) in &homes {
                shards.entry(shard).or_default().insert(tensor);
            }
            shards.into_iter().try_for_each(|(shard, listed)| {
                read_listed(&locate(shard)?, listed, contents).context(|| shard)
            })
        }
        _ => fail!(VALUE, "expected an index of weights, with the field `records` or `weight_map`"),
    }
}

/// Reads the tensors that the index places in this shard.
fn read_listed(shard: &Path, mut listed: FastSet<&str>, contents: &mut Contents<'_>) -> Result<()> {
    let earlier = contents.named.len();
    contents.read_shard(shard, Contents::read_tensors)?;
    let found = contents.named.split_off(earlier);
    contents.named.extend(found.into_iter().filter(|(name, _)| listed.remove(name.as_str())));
    match listed.iter().min() {
        Some(name) => fail!(VALUE, "it lacks `{name}`, which the index places there"),
        None => Ok(()),
    }
}
