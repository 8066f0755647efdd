//! The file that a module came from, kept open so that the module can be pickled by content.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};

/// Deleting the file, or renaming another over it, leaves this one readable. Only a write in
/// place does not, and that is noticed.
pub struct LibraryFile {
    pub path: PathBuf,
    file: File,
    loaded: Metadata,
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::ino(a) != std::os::unix::fs::MetadataExt::ino(b) {
        return false;
    }
    (a.len(), a.modified().ok()) == (b.len(), b.modified().ok())
}

impl LibraryFile {
    /// Runs `load`, and keeps the file if it is certain to be the one that `load` read.
    pub fn keep<T>(
        path: &Path,
        load: impl FnOnce() -> packrt::Result<T>,
    ) -> packrt::Result<(T, Option<Self>)> {
        let before = fs::metadata(path);
        let result = load()?;
        let open = || {
            let file = File::open(path).ok()?;
            let loaded = file.metadata().ok()?;
            is_same(&loaded, &before.ok()?).then(|| Self { path: path.into(), file, loaded })
        };
        Ok((result, open()))
    }

    pub fn len(&self) -> usize {
        self.loaded.len() as usize
    }

    /// Fills `content`, which is `len` long, and tells whether that is what was loaded.
    pub fn read(&self, content: &mut [u8]) -> io::Result<bool> {
        // Reads name their position, since threads and forked processes share the file's own.
        #[cfg(unix)]
        use std::os::unix::fs::FileExt;
        #[cfg(windows)]
        use std::os::windows::fs::FileExt;

        let mut filled = 0;
        while filled < content.len() {
            #[cfg(unix)]
            let count = self.file.read_at(&mut content[filled..], filled as u64)?;
            #[cfg(windows)]
            let count = self.file.seek_read(&mut content[filled..], filled as u64)?;
            if count == 0 {
                return Ok(false);
            }
            filled += count;
        }
        Ok(is_same(&self.file.metadata()?, &self.loaded))
    }
}
