//! Compiles CUDA source with NVRTC, which is only loaded once a module needs it.

use std::ffi::{CStr, c_int};
use std::path::PathBuf;

use super::{error, sys};
use crate::backend::cuda_family::{self as family, Compilation, Interface, Library, options_for};
use crate::base::Once;
use crate::base::{Result, error};
use crate::device::Program;

static INTERFACE: Interface = Interface {
    title: "NVRTC",
    variable: "PACKRT_NVRTC_LIBRARY",
    prefix: "nvrtc",
    out_of_memory: None,
    status_name: error::compiler_status,
};

/// Each major release, with its file on Linux and on Windows.
const RELEASES: [(c_int, &str, &str); 3] = [
    (13, "libnvrtc.so.13", "nvrtc64_130_0.dll"),
    (12, "libnvrtc.so.12", "nvrtc64_120_0.dll"),
    (11, "libnvrtc.so.11.2", "nvrtc64_112_0.dll"),
];

/// TVM's own choices, so that results agree with its runtime's.
const DEFAULT_OPTIONS: [&str; 3] = ["--std=c++17", "-default-device", "--use_fast_math"];

/// The little of libcu++ that every TVM kernel includes, for machines with no toolkit.
const BUNDLED_HEADERS: [(&CStr, &CStr); 2] = [
    (c"cuda/std/cstdint", header(concat!(include_str!("include/cstdint.h"), "\0"))),
    (c"cuda/std/type_traits", header(concat!(include_str!("include/type_traits.h"), "\0"))),
];

const fn header(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("a header has a NUL in it"),
    }
}

struct Nvrtc {
    common: family::sys::Compiler,
    own: sys::Compiler,
    major: c_int,
    /// The compute capabilities that it can target.
    architectures: Vec<c_int>,
}

fn toolkit() -> Option<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    named.map(PathBuf::from).chain(["/usr/local/cuda".into()]).find(|folder| folder.is_dir())
}

impl Nvrtc {
    fn load(driver_major: c_int) -> Result<Self> {
        let mut folders = vec![PathBuf::new()];
        let inside = if cfg!(windows) { ["bin/x64", "bin"] } else { ["lib64", "lib"] };
        folders.extend(toolkit().into_iter().flat_map(|root| inside.map(|name| root.join(name))));
        // A driver cannot load what a later major release compiles.
        let releases = RELEASES.iter().filter(|(major, ..)| *major <= driver_major);
        let names = releases.map(|(_, linux, windows)| if cfg!(windows) { windows } else { linux });
        let paths = names.flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
        let library = Library::open(&INTERFACE, paths.collect())?;

        let (common, own) = (family::sys::Compiler::bind(library)?, sys::Compiler::bind(library)?);
        let (mut major, mut count) = (0, 0);
        // SAFETY: each result is written to a local, and the list has the size that NVRTC gave.
        unsafe {
            own.version(&mut major, &mut 0)?;
            own.architecture_count(&mut count)?;
            let mut architectures = vec![0; count.unsigned_abs() as usize];
            own.architectures(architectures.as_mut_ptr())?;
            Ok(Self { common, own, major, architectures })
        }
    }

    /// Machine code for the device itself if possible, since a driver refuses PTX that is newer
    /// than it is. A device that NVRTC does not know gets PTX for the nearest older one.
    fn target(&self, capability: usize) -> Result<String> {
        let known = self.architectures.iter().map(|known| known.unsigned_abs() as usize);
        let nearest = known.filter(|known| *known <= capability).max().ok_or_else(|| {
            let (major, known) = (self.major, &self.architectures);
            error!(
                UNSUPPORTED,
                "NVRTC {major} compiles for {known:?}, but the device is sm_{capability}"
            )
        })?;
        Ok(match nearest == capability {
            // The suffix allows the instructions that only this architecture has.
            true if capability >= 90 && self.major >= 12 => format!("sm_{capability}a"),
            true => format!("sm_{capability}"),
            false => format!("compute_{nearest}"),
        })
    }
}

pub(super) fn compile(
    program: &Program,
    capability: usize,
    driver_major: c_int,
) -> Result<Vec<u8>> {
    static NVRTC: Once<Result<Nvrtc>> = Once::new();
    let nvrtc = NVRTC.get_or_init(|| Nvrtc::load(driver_major)).as_ref().map_err(Clone::clone)?;

    let mut options = options_for(program, &DEFAULT_OPTIONS, &nvrtc.target(capability)?);
    let mut headers = &BUNDLED_HEADERS[..];
    for folder in
        toolkit().iter().flat_map(|root| ["include", "include/cccl"].map(|name| root.join(name)))
    {
        if folder.join("cuda/std/cstdint").is_file() {
            headers = &[];
        }
        options.push(format!("--include-path={}", folder.display()));
    }
    let compiled = Compilation::new(&nvrtc.common, &program.code, headers, &options)?;
    let cubin = compiled.code()?;
    if !cubin.is_empty() {
        return Ok(cubin);
    }
    // SAFETY: `nvrtcGetPTX` writes as many bytes as `nvrtcGetPTXSize` reports.
    unsafe {
        compiled.read(
            |handle, len| nvrtc.own.ptx_size(handle, len),
            |handle, to| nvrtc.own.ptx(handle, to),
        )
    }
}
