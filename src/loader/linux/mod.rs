//! Maps an ELF library under a parent shim, which binds its undefined symbols to this runtime.

mod code_file;
mod elf;
mod helpers;
mod private_copy;
mod shim;

use std::ffi::{CString, c_void};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use self::code_file::CodeFile;
use self::elf::{Depth, Image};
use self::helpers::Dependencies;
use self::private_copy::{Layout, ranges_in_use};
use super::mapped::Code;
use super::origin::is_the_systems;
use super::{Mapped, Source, system_refusal};
use crate::abi::symbols;
use crate::base::{Error, NO_DESCRIPTORS, Result, ensure, error};

#[cfg(target_env = "gnu")]
const PREFER_LOCAL_SYMBOLS: i32 = libc::RTLD_DEEPBIND;
#[cfg(not(target_env = "gnu"))]
const PREFER_LOCAL_SYMBOLS: i32 = 0;

/// The library's own handle goes first, so that it and its parent are unmapped in one pass.
pub(super) struct Handles {
    own: Library,
    _parent: Library,
}

impl Handles {
    pub(super) fn address(&self, name: &str) -> Option<*mut c_void> {
        // SAFETY: the symbol is only taken as an address.
        unsafe { self.own.get::<*mut c_void>(name) }.ok().map(|symbol| *symbol)
    }
}

#[cfg(fuzzing)]
pub(crate) fn parse_only(bytes: &[u8]) -> Result<()> {
    super::hints::Hints::default().scan(bytes, |name| name.len() == 4);
    let image = elf::parse(bytes, Depth::Symbols)?;
    Layout::of(&image);
    elf::names_a_kernel_body(bytes);
    image.symbols.generation().map(drop)
}

/// `unchanged` is asked, before any code runs, whether the file stayed the same while it was read.
///
/// # Safety
/// The library's constructors are trusted.
pub(super) unsafe fn map(
    source: &mut dyn Source,
    path: &Path,
    in_place: bool,
    unchanged: &dyn Fn() -> Result<()>,
) -> Result<Mapped> {
    let mut image = elf::parse(&object::ReadCache::new(&mut *source), Depth::Symbols)?;
    let generation = image.symbols.generation()?;
    let (definitions, dependencies) =
        (symbols::for_imports(generation), Dependencies::of(&mut image, path)?);
    ensure!(
        !(in_place && image.needs_tvm),
        UNSUPPORTED,
        "it links to TVM's runtime library, so it cannot be loaded in place"
    );
    let layout = Layout::of(&image);
    let copy = (!in_place).then(|| layout.write(source, path, &image)).transpose()?;
    let in_use = ranges_in_use(&image);
    image.symbols.read_hints(source, in_use, |source| {
        elf::names_a_kernel_body(&object::ReadCache::new(source))
    })?;
    unchanged()?;
    let target = copy.as_ref().map_or(path, |copy| &copy.path);

    // Constructors run in the reverse of this order.
    let files =
        [target].into_iter().chain(dependencies.copies.iter().rev().map(|copy| &*copy.path));
    let names = dependencies.names.iter().map(String::as_bytes);
    let needed: Vec<_> = files.map(|file| file.as_os_str().as_bytes()).chain(names).collect();
    let run_path = Some(dependencies.folders.join(":")).filter(|folders| !folders.is_empty());
    let shim =
        shim::build(&definitions, &needed, run_path.as_ref().map(String::as_bytes), image.flags);
    let mut parent = CodeFile::new(path, shim.len() as u64)?;
    parent.file.write_all(&shim)?;

    let binding =
        if is_contested(&image, &dependencies, &definitions) { PREFER_LOCAL_SYMBOLS } else { 0 };
    let open = |path: &Path, flags| {
        // SAFETY: mapping runs only the constructors, which the caller trusts.
        let opened = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) };
        opened.map_err(|cause| refusal(&cause, target))
    };
    let is_inert = !(image.has_constructors || image.needs_tvm || in_place)
        && image.needed.iter().all(|(name, _)| is_the_systems(name));
    let parent = open(&parent.path, binding)?;
    let handles = Handles { own: open(target, libc::RTLD_NOLOAD)?, _parent: parent };
    let code = Code::new(handles, image.symbols.lifetime(generation, is_inert));
    Ok(Mapped { code, symbols: image.symbols, blob: image.blob })
}

fn refusal(cause: &libloading::Error, target: &Path) -> Error {
    let detail = system_refusal(cause).replace(&format!("{}: ", target.display()), "");
    if detail.contains("Too many open files") {
        return error!(IO, "{NO_DESCRIPTORS}{detail}");
    }
    let is_about_memory = ["map ", "protect", "allocate"].iter().any(|word| detail.contains(word));
    let exhaustion = is_about_memory.then(mappings_exhausted).flatten();
    exhaustion.unwrap_or_else(|| error!(RUNTIME, "the system's loader refused it: {detail}"))
}

/// The error for a process that is within one library of the system's limit on mappings.
fn mappings_exhausted() -> Option<Error> {
    const FOR_ONE_LOAD: usize = 32;
    let limit: usize =
        std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()?;
    let count = BufReader::new(std::fs::File::open("/proc/self/maps").ok()?).split(b'\n').count();
    (count + FOR_ONE_LOAD > limit).then(|| {
        error!(
            OUT_OF_MEMORY,
            "the process has {count} memory mappings, and the limit is {limit}; drop or reuse modules, or \
             raise vm.max_map_count with sysctl"
        )
    })
}

/// Whether something other than this runtime, such as TVM, offers the library's symbols globally.
///
/// Only then is deep binding used, as sanitizers and replaced allocators do not get on with it.
fn is_contested(image: &Image, dependencies: &Dependencies, definitions: &[(&str, usize)]) -> bool {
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
        .chain(&dependencies.imports)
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
