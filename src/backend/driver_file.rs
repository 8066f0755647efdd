//! Finds a driver's shared library at run time.

use std::path::PathBuf;

use libloading::Library;

use crate::base::{Result, fail};

/// Opens the first of `candidates` that loads, unless the environment's `variable` names a file.
pub(super) fn open(
    title: &str,
    variable: &str,
    candidates: Vec<PathBuf>,
) -> Result<(Library, PathBuf)> {
    let chosen = std::env::var_os(variable).filter(|path| !path.is_empty());
    let mut reasons = Vec::new();
    for path in chosen.map_or(candidates, |path| vec![path.into()]) {
        // SAFETY: installed drivers, and files that the environment names, are trusted.
        match unsafe { Library::new(&path) } {
            Ok(library) => return Ok((library, path)),
            Err(cause) => {
                let detail = std::error::Error::source(&cause).unwrap_or(&cause).to_string();
                let name = path.display().to_string();
                let named = detail.contains(&name);
                reasons.push(if named { detail } else { format!("{name}: {detail}") });
            }
        }
    }
    fail!(RUNTIME, "cannot load {title} ({variable} sets its path): {}", reasons.join("; "))
}
