//! Compiles HIP source with hiprtc, which is only loaded once a module needs it.

use super::device::Version;
use super::error;
use crate::backend::cuda_family::{Compilation, Interface, Library, options_for, sys};
use crate::backend::installations;
use crate::base::Once;
use crate::base::Result;
use crate::device::Program;

static INTERFACE: Interface = Interface {
    title: "hiprtc",
    variable: "PACKRT_HIPRTC_LIBRARY",
    prefix: "hiprtc",
    out_of_memory: None,
    status_name: error::compiler_status,
};

/// The compiler of the runtime's own release, whose code objects that runtime can load.
fn load(Version { major, minor }: Version, runtime: &Library) -> Result<sys::Compiler> {
    let names = match major {
        _ if cfg!(windows) => vec![format!("hiprtc{major:02}{minor:02}.dll")],
        // At first the compiler was part of the runtime's library.
        5 => vec!["libhiprtc.so.5".into(), "libamdhip64.so.5".into()],
        _ => vec![format!("libhiprtc.so.{major}")],
    };
    let beside =
        runtime.location().parent().map(|folder| installations::entries(folder, "libhiprtc.so"));
    let candidates = [beside.unwrap_or_default(), super::candidates(&names)].concat();
    sys::Compiler::bind(Library::open(&INTERFACE, candidates)?)
}

pub(super) fn compile(
    program: &Program,
    target: &str,
    version: Version,
    runtime: &Library,
) -> Result<Vec<u8>> {
    static HIPRTC: Once<Result<sys::Compiler>> = Once::new();
    let calls = HIPRTC.get_or_init(|| load(version, runtime)).as_ref().map_err(Clone::clone)?;
    Compilation::new(calls, &program.code, &[], &options_for(program, &["-O3"], target))?.code()
}
