//! The folder of `--out`, which holds the results of one run and of no other.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use packrt::{Error, Result, Tensor, npy};

use crate::invalid;

/// Replaces `0.npy`, `1.npy` and so on. Nothing is touched until every new file is complete.
pub fn replace_results(folder: &Path, tensors: &[Tensor], inputs: &[PathBuf]) -> Result<()> {
    let in_folder = |cause| Error::from(cause).context(folder.display());
    fs::create_dir_all(folder).map_err(in_folder)?;
    let unfinished =
        tempfile::Builder::new().prefix(".packrt-").tempdir_in(folder).map_err(in_folder)?;
    let name = |index: usize| format!("{index}.npy");
    for (index, tensor) in tensors.iter().enumerate() {
        let path = folder.join(name(index));
        let written = match path.is_dir() {
            true => invalid("expected a file or nothing, got a folder"),
            false => write(&unfinished.path().join(name(index)), tensor),
        };
        written.map_err(|error| error.context(path.display()))?;
    }
    // The earlier results all go first, and from the last, so that no moment shows a mix of two runs.
    let paths = (0..).map(|index| (index, folder.join(name(index))));
    let earlier: Vec<_> =
        paths.take_while(|(index, path)| *index < tensors.len() || path.is_file()).collect();
    // Numbered files may be a user's data. A run that only renews its own inputs loses none.
    let inputs = Vec::from_iter(inputs.iter().flat_map(fs::canonicalize));
    let is_input = |path: &PathBuf| fs::canonicalize(path).is_ok_and(|path| inputs.contains(&path));
    if earlier.len() > tensors.len()
        && let Some((_, input)) = earlier.iter().find(|(_, path)| is_input(path))
    {
        return invalid(format!(
            "--out: the results would replace all {} numbered files beside the input {}; choose another folder",
            earlier.len(),
            input.display()
        ));
    }
    let mut present = earlier.iter().rev().filter(|(_, path)| path.is_file());
    present.try_for_each(|(_, path)| fs::remove_file(path)).map_err(in_folder)?;
    let publish = |index| fs::rename(unfinished.path().join(name(index)), folder.join(name(index)));
    (0..tensors.len()).try_for_each(publish).map_err(in_folder)
}

fn write(path: &Path, tensor: &Tensor) -> Result<()> {
    let mut out = BufWriter::new(File::create_new(path)?);
    npy::write(tensor, &mut out)?;
    Ok(out.into_inner().map(drop).map_err(|failure| failure.into_error())?)
}
