//! Opening, watching and replacing files, with the checks that all formats share.

use std::fs::{self, File};
use std::hash::{BuildHasher, Hasher};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::hash::Seeded;
use super::{Result, ensure};

/// Opens a regular file and gives its length. Opening a pipe could block for ever.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    ensure!(fs::metadata(path)?.is_file(), VALUE, "expected a regular file");
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    Ok((file, len))
}

/// Replaces `path` with what `write` produces. Readers see the old file or the whole new one.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    // Follow a link, so that the file it names is the one replaced.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let existing = fs::metadata(&path).ok();
    ensure!(existing.as_ref().is_none_or(|old| old.is_file()), VALUE, "expected a regular file");
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let temporary = tempfile::Builder::new()
        .prefix(".packrt-")
        .make_in(folder.unwrap_or(Path::new(".")), |path| File::create_new(path))?;
    if let Some(old) = existing {
        temporary.as_file().set_permissions(old.permissions())?;
    }
    let mut writer = BufWriter::new(WithinLimit { file: temporary.as_file(), written: 0 });
    write(&mut writer)?;
    writer.into_inner().map_err(|error| error.into_error())?.file.sync_all()?;
    // On Windows this replaces a file that is being read, which `persist` would not.
    let mut temporary = temporary.into_temp_path();
    fs::rename(&temporary, &path)?;
    temporary.disable_cleanup(true);
    Ok(())
}

/// Fails if the process may not write a file of `len` bytes. Trying would end it with `SIGXFSZ`.
pub(crate) fn expect_size_allowed(len: u64) -> io::Result<()> {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the call only fills in the local structure.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
        if len > limit.rlim_cur {
            let message = format!(
                "a file of {len} bytes is over the limit of {} (`ulimit -f`)",
                limit.rlim_cur
            );
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
    }
    let _ = len;
    Ok(())
}

struct WithinLimit<'a> {
    file: &'a File,
    written: u64,
}

impl Write for WithinLimit<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        expect_size_allowed(self.written + bytes.len() as u64)?;
        self.file.write(bytes).inspect(|count| self.written += *count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A file's size and time, which every write changes sooner or later.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Stamp(u64, Option<SystemTime>);

impl Stamp {
    pub(crate) fn of(metadata: &fs::Metadata) -> Self {
        Self(metadata.len(), metadata.modified().ok())
    }

    /// Whether a write could still change the file and leave the stamp as it is: one in the same tick
    /// of the clock, or a single long one that is under way.
    fn is_unsettled(self) -> bool {
        let Self(len, Some(modified)) = self else { return false };
        let in_whole_seconds = modified
            .duration_since(SystemTime::UNIX_EPOCH)
            .is_ok_and(|time| time.subsec_nanos() == 0);
        let tick = Duration::from_millis(if in_whole_seconds { 2000 } else { 20 });
        modified.elapsed().is_ok_and(|age| age < tick + Duration::from_nanos(len.saturating_mul(2)))
    }
}

/// Notices a write to a file while it is being read. Both methods rewind the file.
pub(crate) struct Watch {
    pub(crate) stamp: Stamp,
    /// Only a file that was written a moment ago has its content compared.
    digest: Option<(Seeded, u64)>,
}

impl Watch {
    pub(crate) fn start(file: &File) -> Result<Self> {
        let stamp = Stamp::of(&file.metadata()?);
        let seed = stamp.is_unsettled().then(Seeded::default);
        let digest = seed.map(|seed| digest(file, stamp, &seed).map(|digest| (seed, digest)));
        Ok(Self { stamp, digest: digest.transpose()? })
    }

    pub(crate) fn expect_unchanged(&self, file: &File) -> Result<()> {
        let is_same =
            |(seed, before): &(Seeded, u64)| Ok(digest(file, self.stamp, seed)? == *before);
        let same_content: Result<bool> = self.digest.as_ref().map_or(Ok(true), is_same);
        expect_same(same_content? && Stamp::of(&file.metadata()?) == self.stamp)
    }
}

pub(crate) fn expect_same(is_same: bool) -> Result<()> {
    ensure!(is_same, IO, "the file changed while it was being read; load it once it is complete");
    Ok(())
}

fn digest(mut file: &File, Stamp(len, _): Stamp, seed: &Seeded) -> Result<u64> {
    const PIECE: u64 = 1 << 16;
    let (mut hasher, mut piece) =
        (seed.build_hasher(), Vec::with_capacity(PIECE.min(len) as usize));
    file.rewind()?;
    for _ in 0..len.div_ceil(PIECE) {
        piece.clear();
        file.take(PIECE).read_to_end(&mut piece)?;
        hasher.write(&piece);
    }
    file.rewind()?;
    Ok(hasher.finish())
}
