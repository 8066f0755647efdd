//! Where files of weights are: on a disk, or in memory by name.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::base::file::{self, Stamp, Watch};
use crate::base::{MemoryFile, Result, Source, error};

#[derive(Clone, Copy, Default)]
pub(super) enum Place<'a> {
    #[default]
    Disk,
    /// The files of one folder, whose path is empty.
    Memory(&'a [(&'a str, &'a [u8])]),
}

fn plain(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

impl Place<'_> {
    /// Gives `read` a file and its length. On a disk, it fails if the file changes meanwhile.
    pub(super) fn read<T>(
        self,
        path: &Path,
        read: impl FnOnce(&mut dyn Source, u64) -> Result<T>,
    ) -> Result<(T, Option<Stamp>)> {
        if let Self::Memory(files) = self {
            let found = files.iter().find(|(name, _)| plain(name.as_ref()) == plain(path));
            let (_, bytes) = found.ok_or_else(|| error!(KEY, "it is not among the files"))?;
            return Ok((read(&mut MemoryFile::new(bytes), bytes.len() as u64)?, None));
        }
        let (file, len) = file::open(path)?;
        let watch = Watch::start(&file)?;
        let outcome = read(&mut &file, len);
        // A change explains any other failure.
        watch.expect_unchanged(&file).and(outcome).map(|value| (value, Some(watch.stamp)))
    }

    /// The names in a folder, or `None` if the path is not one.
    pub(super) fn list(self, path: &Path) -> Result<Option<Vec<String>>> {
        Ok(match self {
            Self::Memory(files) if path.as_os_str().is_empty() => Some(
                files.iter().map(|(name, _)| plain(name.as_ref()).display().to_string()).collect(),
            ),
            Self::Disk if path.is_dir() => {
                let entries = fs::read_dir(path)?.collect::<Result<Vec<_>, _>>()?;
                Some(entries.iter().flat_map(|entry| entry.file_name().into_string()).collect())
            }
            _ => None,
        })
    }

    /// The one spelling of a file's folder.
    pub(super) fn folder_of(self, path: &Path) -> Result<PathBuf> {
        let folder = path.with_file_name(".");
        Ok(if let Self::Disk = self { folder.canonicalize()? } else { plain(&folder) })
    }
}
