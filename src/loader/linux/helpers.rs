//! A library's dependencies. Those that link to TVM's runtime get private copies too.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::code_file::CodeFile;
use super::elf::{self, Depth, Image};
use super::private_copy::Layout;
use crate::base::file::{self, Stamp};
use crate::base::{Context, FastMap, Result, Table, ensure, limits};

/// The private copies of libraries that others depend on. Each is mapped once, and then found by name.
static HELPER_COPIES: Table<(PathBuf, Stamp), Arc<CodeFile>> = Table::new();

/// What the parent shim must load and search on behalf of copies, which have lost their folders.
#[derive(Default)]
pub(super) struct Dependencies {
    /// Each comes after those that it depends on.
    pub(super) copies: Vec<Arc<CodeFile>>,
    /// The undefined symbols of those copies.
    pub(super) imports: Vec<String>,
    pub(super) names: Vec<String>,
    pub(super) folders: Vec<String>,
    /// For each file that has been looked at: if it was copied, whether it defines symbol versions.
    seen: FastMap<PathBuf, Option<bool>>,
}

impl Dependencies {
    /// Examines the dependencies of the library at `path`, and adds the patches for them to `image`.
    pub(super) fn of(image: &mut Image, path: &Path) -> Result<Self> {
        let mut all = Self::default();
        all.seen.insert(path.to_owned(), None);
        all.redirect(image, path, &[], 0)?;
        all.keep_findable(image, path);
        Ok(all)
    }

    fn keep_findable(&mut self, image: &Image, path: &Path) {
        if image.run_path.as_ref().is_some_and(|run_path| run_path.contains("ORIGIN")) {
            self.names.extend(image.needed.iter().map(|(name, _)| name.clone()));
            self.folders.extend(run_path(image, path));
        }
    }

    /// Drops the dependencies that are copied from `image`, which then counts as needing TVM.
    fn redirect(
        &mut self,
        image: &mut Image,
        path: &Path,
        inherited: &[String],
        depth: usize,
    ) -> Result<()> {
        ensure!(
            depth <= limits::NESTING,
            VALUE,
            "its dependencies are over {} deep",
            limits::NESTING
        );
        let folders = [&run_path(image, path), inherited].concat();
        for (name, dropped) in std::mem::take(&mut image.needed) {
            let found = locate(&name, &folders).map(|helper| self.examine(helper, &folders, depth));
            match found.transpose().context(|| format!("its dependency {name}"))?.flatten() {
                // The loader insists on finding a library whose versions are used by its own name.
                Some(defines_versions) => {
                    image.patches.extend((!defines_versions).then_some(dropped));
                    image.needs_tvm = true;
                }
                None => image.needed.push((name, dropped)),
            }
        }
        Ok(())
    }

    fn examine(&mut self, path: PathBuf, folders: &[String], depth: usize) -> Result<Option<bool>> {
        if let Some(known) = self.seen.get(&path) {
            return Ok(*known);
        }
        self.seen.insert(path.clone(), None);
        let (file, _) = file::open(&path)?;
        // The system's loader has the last word on a file that is not for this machine.
        let Ok(mut image) = elf::parse(&object::ReadCache::new(&file), Depth::Dependencies) else {
            return Ok(None);
        };
        self.redirect(&mut image, &path, folders, depth + 1)?;
        if !image.needs_tvm {
            return Ok(None);
        }
        let whole = elf::parse(&object::ReadCache::new(&file), Depth::Symbols)?;
        // Without its name, TVM's own runtime cannot take the copy for the original.
        image.patches.extend(
            whole.patches.into_iter().chain(image.forget_name.filter(|_| !image.defines_versions)),
        );
        // Libraries that share a helper share its variables, as they do under the system's loader.
        let key = (path.clone(), Stamp::of(&file.metadata()?));
        self.copies.push(match HELPER_COPIES.get(&key) {
            Some(earlier) => earlier,
            None => HELPER_COPIES
                .get_or_insert(key, &Layout::of(&image).write(&mut &file, &path, &image)?.into()),
        });
        self.imports.extend(whole.symbols.imports);
        self.keep_findable(&image, &path);
        self.seen.insert(path, Some(image.defines_versions));
        Ok(Some(image.defines_versions))
    }
}

fn run_path(image: &Image, path: &Path) -> Vec<String> {
    let origin = path.parent().map(Path::to_string_lossy).unwrap_or_default();
    let folders = image.run_path.iter().flat_map(|run_path| run_path.split(':'));
    folders
        .map(|folder| folder.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", &origin))
        .collect()
}

/// Where the system's loader would find `name`, short of the system's own folders.
fn locate(name: &str, run_path: &[String]) -> Option<PathBuf> {
    if name.contains('/') {
        return Path::new(name).canonicalize().ok();
    }
    let variable = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = std::env::split_paths(&variable).chain(run_path.iter().map(PathBuf::from));
    let mut candidates =
        folders.filter(|folder| !folder.as_os_str().is_empty()).map(|folder| folder.join(name));
    candidates.find(|file| file.is_file())?.canonicalize().ok()
}
