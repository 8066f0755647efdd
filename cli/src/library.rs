//! The library that a command works on.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use packrt::{Module, Result};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A library that TVM exported
    #[arg(value_name = "LIB")]
    library: PathBuf,
    /// The bytecode of a Relay VM model that was saved apart from its library, usually code.ro
    #[arg(long, value_name = "FILE")]
    bytecode: Option<PathBuf>,
}

/// Reads no more than the file's stated size, as a device may be endless.
fn read(path: &Path) -> Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    (&file).take(file.metadata()?.len()).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Options {
    pub fn load(&self) -> Result<Module> {
        // SAFETY: the user named this library, and the help says that it is trusted.
        let module = unsafe { Module::load(&self.library) }?;
        let Some(path) = &self.bytecode else { return Ok(module) };
        read(path)
            .and_then(|bytecode| module.with_bytecode(bytecode))
            .map_err(|error| error.context(path.display()))
    }
}
