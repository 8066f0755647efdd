//! Short-lived files that the system's loader can map as code.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::{Result, error, file, is_out_of_descriptors};
use crate::object::own_mark;

/// How many memory files have been named.
static CODE_FILES: AtomicU64 = AtomicU64::new(0);

pub(super) struct CodeFile {
    pub(super) file: File,
    /// A name that the loader has never seen: it would take a known one for the earlier library.
    pub(super) path: PathBuf,
    _deleted_on_drop: Option<tempfile::TempPath>,
}

fn memory_file() -> io::Result<File> {
    // SAFETY: the name is a C string, and a successful call returns a descriptor that is ours.
    unsafe {
        match libc::memfd_create(c"packrt".as_ptr(), libc::MFD_CLOEXEC) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}

impl CodeFile {
    /// A file of `len` zeros: in memory, or else in the temporary folder, or else beside `library`.
    pub(super) fn new(library: &Path, len: u64) -> Result<Self> {
        file::expect_size_allowed(len)?;
        let mut reasons = Vec::new();
        let folders = [
            Some(std::env::temp_dir()),
            library.parent().filter(|folder| folder.is_absolute()).map(Path::to_owned),
        ];
        for folder in [None].into_iter().chain(folders.into_iter().flatten().map(Some)) {
            match folder
                .as_deref()
                .map_or_else(Self::in_memory, Self::in_folder)
                .and_then(Self::executable)
            {
                Ok(code_file) => return Ok(code_file.file.set_len(len).map(|()| code_file)?),
                // Another place would not help with either of these.
                Err(cause) if is_out_of_descriptors(&cause) => return Err(cause.into()),
                Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => {
                    return Err(super::mappings_exhausted().unwrap_or_else(|| cause.into()));
                }
                Err(cause) => reasons.push(format!(
                    "{}: {cause}",
                    folder.unwrap_or("memory, through /proc".into()).display()
                )),
            }
        }
        Err(error!(
            IO,
            "found no place for an executable file (set TMPDIR to one); tried {}",
            reasons.join("; ")
        ))
    }

    fn in_memory() -> io::Result<Self> {
        let file = memory_file()?;
        // Descriptor numbers come round again, so spell a serial number in redundant separators.
        let serial = format!("{:b}", CODE_FILES.fetch_add(1, Ordering::Relaxed) + 1)
            .replace('0', "/")
            .replace('1', "./");
        // Another copy of this runtime in the process has serial numbers of its own.
        let runtime = format!("{:b}", own_mark()).replace('0', "/").replace('1', "./");
        let path = PathBuf::from(format!("/proc/self/{runtime}fd/{serial}{}", file.as_raw_fd()));
        File::open(&path)?;
        Ok(Self { file, path, _deleted_on_drop: None })
    }

    fn in_folder(folder: &Path) -> io::Result<Self> {
        let (file, path) = tempfile::Builder::new()
            .prefix(".packrt-")
            .rand_bytes(16)
            .tempfile_in(folder)?
            .into_parts();
        Ok(Self { file, path: path.to_owned(), _deleted_on_drop: Some(path) })
    }

    fn executable(self) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_EXEC;
        // SAFETY: the trial mapping is new, and is removed without being touched.
        unsafe {
            match libc::mmap(
                std::ptr::null_mut(),
                1,
                access,
                libc::MAP_PRIVATE,
                self.file.as_raw_fd(),
                0,
            ) {
                libc::MAP_FAILED => return Err(io::Error::last_os_error()),
                mapping => libc::munmap(mapping, 1),
            }
        };
        Ok(self)
    }
}
