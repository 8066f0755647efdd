//! Saves the device source in each library: `packrt-doubles FOLDER LIBRARY...`

use std::path::PathBuf;

use packrt::{Module, Result};

fn source_in(module: &Module) -> Option<String> {
    module.source().ok().or_else(|| module.imports().iter().find_map(source_in))
}

fn main() -> Result<()> {
    let mut paths = std::env::args_os().skip(1).map(PathBuf::from);
    let folder = paths.next().expect("a folder");
    for library in paths {
        // SAFETY: these are the project's own fixtures.
        let module = unsafe { Module::load(&library) }?;
        let name = library.file_stem().expect("a file");
        std::fs::write(folder.join(name), source_in(&module).expect("device source"))?;
    }
    Ok(())
}
