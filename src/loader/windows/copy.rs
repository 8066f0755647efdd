//! A patched copy of a library in the temporary folder, for one that needs the system's loader.

use std::fs::{self, OpenOptions};
use std::ops::Range;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
use object::ReadRef;
use object::pe::{self, IMAGE_DIRECTORY_ENTRY_BOUND_IMPORT, IMAGE_DIRECTORY_ENTRY_IMPORT};
use windows_sys::Win32::Storage::FileSystem::{DELETE, FILE_FLAG_DELETE_ON_CLOSE};

use super::File;
use crate::base::{Result, error};
use crate::loader::sections::{damaged, outside};
use crate::loader::system_refusal;

const PREFIX: &str = "packrt-";

/// The system deletes it when this is dropped or the process ends, unless it is still mapped.
pub(super) struct Copy {
    path: PathBuf,
    _deleted_on_close: fs::File,
}

impl Copy {
    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}

/// The copy imports nothing: it holds the `addresses` already. It has zeros in the `hole`.
pub(super) fn write(
    file: &File<'_, '_>,
    hole: &Range<u64>,
    addresses: &[(u32, usize)],
) -> Result<Copy> {
    remove_leftovers();
    let copy = tempfile::Builder::new().prefix(PREFIX).suffix(".dll").rand_bytes(16).tempfile()?;
    let put = |bytes: &[u8], at| match copy.as_file().seek_write(bytes, at)? == bytes.len() {
        true => Ok(()),
        false => Err(error!(IO, "the temporary folder has no room for a copy of it")),
    };
    let unreadable = |()| damaged("it cannot be read");
    let len = file.data().len().map_err(unreadable)?;
    copy.as_file().set_len(len)?;
    for part in outside(0..len, hole) {
        put(
            file.data().read_bytes_at(part.start, part.end - part.start).map_err(unreadable)?,
            part.start,
        )?;
    }
    for (offset, address) in addresses {
        let place = file.section_table().pe_file_range_at(*offset);
        put(
            &address.to_le_bytes(),
            place.ok_or_else(|| damaged("an import is out of range"))?.0.into(),
        )?;
    }
    let directories =
        file.dos_header().nt_headers_offset() as usize + size_of::<pe::ImageNtHeaders64>();
    for entry in [IMAGE_DIRECTORY_ENTRY_IMPORT, IMAGE_DIRECTORY_ENTRY_BOUND_IMPORT] {
        put(&[0; 8], (directories + 8 * entry) as u64)?;
    }
    // The loader refuses a file that is open for writing.
    let mut path = copy.into_temp_path();
    let handle = OpenOptions::new()
        .access_mode(DELETE)
        .custom_flags(FILE_FLAG_DELETE_ON_CLOSE)
        .open(&path)?;
    path.disable_cleanup(true);
    Ok(Copy { path: path.to_owned(), _deleted_on_close: handle })
}

/// Deletes the copies that were mapped when their processes ended. Those in use refuse that.
fn remove_leftovers() {
    /// A younger one may be about to be mapped.
    const AGE: Duration = Duration::from_secs(60);
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if IS_DONE.swap(true, Ordering::Relaxed) {
        return;
    }
    for entry in fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let middle = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.strip_suffix(".dll"));
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        let is_random =
            |it: &str| it.len() == 16 && it.chars().all(|it| it.is_ascii_alphanumeric());
        if middle.is_some_and(is_random) && age() > Some(AGE) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Has the system map a file, and gives its address too.
///
/// # Safety
/// The library's constructors are trusted.
pub(super) unsafe fn open(path: &Path) -> Result<(usize, Library)> {
    // SAFETY: the caller trusts it, and the handle is put back at once.
    unsafe {
        let handle = Library::load_with_flags(path, LOAD_WITH_ALTERED_SEARCH_PATH)
            .map_err(|cause| {
                error!(RUNTIME, "the system's loader refused it: {}", system_refusal(&cause))
            })?
            .into_raw();
        Ok((handle as usize, Library::from_raw(handle)))
    }
}
