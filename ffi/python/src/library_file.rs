//! The file that a module came from, kept so that the module can be pickled by content.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// A mapping keeps a deleted file without using up a descriptor. Its pages are only read for a pickle.
#[cfg(unix)]
type Content = memmap2::Mmap;
/// Elsewhere a mapping would stop the file from being replaced.
#[cfg(not(unix))]
type Content = Vec<u8>;

/// Deleting the file, or renaming another over it, leaves this one readable. Only a write in
/// place does not, and that is noticed.
pub struct LibraryFile {
    pub path: PathBuf,
    content: Content,
    loaded: Metadata,
    digest: u64,
}

fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    #[cfg(unix)]
    return std::os::unix::fs::MetadataExt::ino(a) == std::os::unix::fs::MetadataExt::ino(b);
    #[cfg(not(unix))]
    (a.created().ok() == b.created().ok())
}

fn is_unchanged(a: &Metadata, b: &Metadata) -> bool {
    is_same_file(a, b) && (a.len(), a.modified().ok()) == (b.len(), b.modified().ok())
}

fn digest(mut source: impl Read) -> io::Result<u64> {
    let (mut hasher, mut piece) =
        (foldhash::quality::FixedState::default().build_hasher(), Vec::new());
    while source.by_ref().take(1 << 16).read_to_end(&mut piece)? > 0 {
        hasher.write(&piece);
        piece.clear();
    }
    Ok(hasher.finish())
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
            #[cfg(unix)]
            // SAFETY: `read` only copies the bytes, and discards them if the file has changed.
            let content = unsafe { Content::map(&file) }.ok()?;
            #[cfg(not(unix))]
            let content = fs::read(path).ok()?;
            let (digest, loaded) = (digest(&file).ok()?, file.metadata().ok()?);
            let path = std::path::absolute(path).ok()?;
            is_unchanged(&loaded, &before.ok()?).then_some(Self { path, content, loaded, digest })
        };
        Ok((result, open()))
    }

    pub fn len(&self) -> usize {
        self.content.len()
    }

    /// Fills `content`, which is `len` long, and tells whether that is what was loaded.
    pub fn read(&self, content: &mut [u8]) -> bool {
        // Touching a mapping past the end of a file that has shrunk is a bus error.
        let now = fs::metadata(&self.path).ok().filter(|now| is_same_file(now, &self.loaded));
        if now.is_some_and(|now| now.len() < self.loaded.len()) {
            return false;
        }
        #[cfg(target_os = "linux")]
        if let Err(refusal) = self.content.advise(memmap2::Advice::PopulateRead)
            && refusal.kind() != io::ErrorKind::InvalidInput
        {
            return false;
        }
        content.copy_from_slice(&self.content);
        digest(&*content).is_ok_and(|digest| digest == self.digest)
    }
}
