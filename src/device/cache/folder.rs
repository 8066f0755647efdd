//! The store on the local disk.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, fmt, fs, io};

use super::{Key, Store};
use crate::base::{Context, Reader, Result, file};

const DEFAULT_MIB: u64 = 512;
const EXTENSION: &str = ".program";
/// How [`file::replace`] names what it is still writing.
const UNFINISHED: &str = ".packrt-";
/// An unfinished file of this age was left by a crash.
const ABANDONED: Duration = Duration::from_secs(3600);

/// A store with one file for each entry, which any number of processes may share.
///
/// Files appear whole or not at all. Past the size limit, those used longest ago are removed.
/// Other files in the folder are left alone.
#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
    limit: u64,
}

/// Another process may remove any file at any time.
fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn user_cache() -> Option<PathBuf> {
    let named = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    if cfg!(windows) {
        return named("LOCALAPPDATA");
    }
    let below_home = if cfg!(target_vendor = "apple") { "Library/Caches" } else { ".cache" };
    named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(below_home)))
}

impl Folder {
    /// A store of at most `limit` bytes at `path`, which is created when it is first written to.
    pub fn new(path: impl Into<PathBuf>, limit: u64) -> Self {
        Self { path: path.into(), limit }
    }

    pub(super) fn from_environment() -> Option<Self> {
        let path = match env::var_os("PACKRT_CACHE_DIR") {
            Some(path) => Some(path).filter(|path| !path.is_empty())?.into(),
            None => user_cache()?.join("packrt").join("programs"),
        };
        let mebibytes = env::var("PACKRT_CACHE_MIB").ok().and_then(|text| text.trim().parse().ok());
        Some(Self::new(path, mebibytes.unwrap_or(DEFAULT_MIB).saturating_mul(1 << 20)))
    }

    fn file(&self, key: Key) -> PathBuf {
        self.path.join(format!("{key}{EXTENSION}"))
    }

    fn names(&self) -> Result<Vec<String>> {
        let entries = if_present(fs::read_dir(&self.path))?.into_iter().flatten().flatten();
        Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    fn create(&self) -> io::Result<()> {
        let mut builder = fs::DirBuilder::new();
        // Entries are code, so only their owner may write them.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.path)
    }

    fn evict(&self) -> Result<()> {
        let mut entries = Vec::new();
        for name in self.names()? {
            let path = self.path.join(&name);
            let Ok(metadata) = fs::metadata(&path) else { continue };
            let used = metadata.modified()?;
            if key_of(&name).is_some() {
                entries.push((used, metadata.len(), path));
            } else if name.starts_with(UNFINISHED)
                && used.elapsed().is_ok_and(|age| age > ABANDONED)
            {
                if_present(fs::remove_file(path))?;
            }
        }
        entries.sort();
        let mut total = 0u64;
        for (_, size, path) in entries.into_iter().rev() {
            total = total.saturating_add(size);
            if total > self.limit {
                if_present(fs::remove_file(path))?;
            }
        }
        Ok(())
    }
}

fn key_of(name: &str) -> Option<Key> {
    name.strip_suffix(EXTENSION)?.parse().ok()
}

/// Marks a file as used. That fails in a read-only folder, which is still good to read.
fn touch(path: &Path) {
    let file = fs::File::options().write(true).open(path);
    let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
}

impl Store for Folder {
    fn get(&self, key: Key) -> Result<Option<Vec<u8>>> {
        let path = self.file(key);
        let (mut file, len) = match file::open(&path) {
            Err(error) if is_absence(&error) => return Ok(None),
            opened => opened.context(|| path.display())?,
        };
        touch(&path);
        Reader::new(&mut file, len).take(len as usize).map(Some).context(|| path.display())
    }

    unsafe fn put(&self, key: Key, bytes: &[u8]) -> Result<()> {
        // It would only push out everything else, and then itself.
        if bytes.len() as u64 > self.limit {
            return Ok(());
        }
        let path = self.file(key);
        self.create().context(|| self)?;
        file::replace(&path, |file| Ok(file.write_all(bytes)?)).context(|| path.display())?;
        touch(&path);
        self.evict().context(|| self)
    }

    fn remove(&self, key: Key) -> Result<()> {
        if_present(fs::remove_file(self.file(key))).map(drop).context(|| self)
    }

    fn keys(&self) -> Result<Vec<Key>> {
        Ok(self.names().context(|| self)?.iter().filter_map(|name| key_of(name)).collect())
    }
}

fn is_absence(error: &crate::Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::NotFound)
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}
