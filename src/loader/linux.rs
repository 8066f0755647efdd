//! Maps an ELF library under a parent shim, which binds its undefined symbols to this runtime.

use std::ffi::{CString, c_void};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::code_file::CodeFile;
use super::elf::{self, Image};
use super::hints::Hints;
use super::{Mapped, shim};
use crate::abi::symbols;
use crate::base::{Result, ensure, error, forever};

#[cfg(target_env = "gnu")]
const PREFER_LOCAL_SYMBOLS: i32 = libc::RTLD_DEEPBIND;
#[cfg(not(target_env = "gnu"))]
const PREFER_LOCAL_SYMBOLS: i32 = 0;

pub(super) fn anonymous_file() -> Result<File> {
    Ok(CodeFile::new(Path::new(""))?.file)
}

/// `unchanged` is asked, before any code runs, whether the file stayed the same while it was read.
///
/// # Safety
/// The library's constructors are trusted.
pub(super) unsafe fn map(
    file: &File,
    path: &Path,
    in_place: bool,
    unchanged: &dyn Fn() -> Result<()>,
) -> Result<Mapped> {
    let mut image = elf::parse(&object::ReadCache::new(file))?;
    let definitions = symbols::for_imports(image.symbols.generation()?);
    ensure!(
        !(in_place && image.needs_tvm),
        UNSUPPORTED,
        "it links to TVM's runtime library, so it cannot be loaded in place"
    );
    let copy = (!in_place).then(|| private_copy(file, path, &image)).transpose()?;
    image.symbols.hints = read_hints(file, &image)?;
    let callees = std::mem::take(&mut image.symbols.hints.builtins);
    unchanged()?;
    let target = copy.as_ref().map_or(path, |copy| &copy.path);

    // A copy has lost its folder, so the shim finds the dependencies that are relative to it.
    let folder = path.parent().map(Path::to_string_lossy).unwrap_or_default();
    let relative = image.run_path.as_ref().filter(|run_path| run_path.contains("ORIGIN"));
    let run_path =
        relative.map(|run_path| run_path.replace("${ORIGIN}", &folder).replace("$ORIGIN", &folder));
    let mut needed = vec![target.as_os_str().as_bytes()];
    needed.extend(image.needed.iter().filter(|_| run_path.is_some()).map(String::as_bytes));
    let mut parent = CodeFile::new(path)?;
    parent.file.write_all(&shim::build(
        &definitions,
        &needed,
        run_path.as_ref().map(String::as_bytes),
        image.flags,
    ))?;

    let binding = if is_contested(&image, &definitions) { PREFER_LOCAL_SYMBOLS } else { 0 };
    let open = |path: &Path, flags| {
        // SAFETY: the caller's contract.
        unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) }.map_err(|cause| {
            let detail = std::error::Error::source(&cause)
                .map_or_else(|| cause.to_string(), ToString::to_string);
            error!(
                RUNTIME,
                "the system's loader refused it: {}",
                detail.replace(&format!("{}: ", target.display()), "")
            )
        })
    };
    // Neither is ever closed: objects keep deleters inside the library.
    std::mem::forget(open(&parent.path, binding)?);
    let handle = forever(Box::new(open(target, libc::RTLD_NOLOAD)?.into()));
    Ok(Mapped { handle, symbols: image.symbols, blob: image.blob, callees })
}

/// The parts of the file that its code can refer to. The blob is read from the file instead.
fn ranges_in_use(image: &Image) -> [Range<u64>; 2] {
    // A system library hands the address of its blob to the runtime.
    let registers_blob =
        image.symbols.imports.iter().any(|name| name.ends_with("RegisterSystemLibSymbol"));
    let hole = image.blob.clone().filter(|_| !registers_blob).unwrap_or(0..0);
    [0..hole.start, hole.end..image.mapped_len]
}

fn private_copy(mut file: &File, path: &Path, image: &Image) -> Result<CodeFile> {
    let mut copy = CodeFile::new(path)?;
    copy.file.set_len(image.mapped_len)?;
    for range in ranges_in_use(image) {
        file.seek(SeekFrom::Start(range.start))?;
        copy.file.seek(SeekFrom::Start(range.start))?;
        io::copy(&mut file.take(range.end - range.start), &mut copy.file)?;
    }
    image
        .patches
        .iter()
        .try_for_each(|(position, byte)| copy.file.write_all_at(&[*byte], *position))?;
    Ok(copy)
}

fn read_hints(file: &File, image: &Image) -> Result<Hints> {
    let imports = |start: &str| image.symbols.imports.iter().any(|name| name.starts_with(start));
    let mut hints = Hints::default();
    // Hand-written code has no use for this function, which generated code reports its errors with.
    if imports("TVMFFIErrorSetRaisedFromCStrParts") || imports("TVMBackendAnyList") {
        for range in ranges_in_use(image) {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut bytes, range.start)?;
            hints.scan(&bytes);
        }
    }
    hints.builtins.retain(|_| imports("TVMBackendAnyList"));
    Ok(hints)
}

/// Whether something other than this runtime, such as TVM, offers the library's symbols globally.
///
/// Only then is deep binding used, as sanitizers and replaced allocators do not get on with it.
fn is_contested(image: &Image, definitions: &[(&str, usize)]) -> bool {
    let home_of = |address: *const c_void| {
        // SAFETY: `Dl_info` is plain data, and `dladdr` only looks the address up.
        unsafe {
            let mut info = std::mem::zeroed();
            (libc::dladdr(address, &raw mut info) != 0).then_some(info.dli_fbase)
        }
    };
    let ours = image
        .symbols
        .imports
        .iter()
        .filter(|name| definitions.iter().any(|(defined, _)| defined == name));
    let slots = image
        .symbols
        .exports
        .keys()
        .filter(|name| name.starts_with("__TVM") || name.starts_with("__tvm_"));
    ours.chain(slots).filter_map(|name| CString::new(name.as_str()).ok()).any(|name| {
        // SAFETY: the name is a C string, and the result is only compared.
        let global = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        let is_our_export = || {
            !name.to_bytes().starts_with(b"__tvm_")
                && home_of(global) == home_of(is_contested as *const c_void)
        };
        !global.is_null() && !is_our_export()
    })
}
