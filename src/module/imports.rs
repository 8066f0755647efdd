use std::sync::Mutex;

use super::Module;
use crate::base::{Result, locked};
use crate::function::Function;

/// A module's imports. A library's code reaches them through a weak reference, since the code stays
/// mapped after its module has gone.
#[derive(Default)]
pub(crate) struct Imports {
    modules: Mutex<Vec<Module>>,
    /// Handles that the module's code has cached without owning them.
    lent: Mutex<Vec<Box<dyn Send + Sync>>>,
}

impl Imports {
    pub(super) fn list(&self) -> Vec<Module> {
        locked(&self.modules).clone()
    }

    /// The caller has ruled out a cycle.
    pub(super) fn add(&self, module: Module) {
        locked(&self.modules).push(module);
    }

    /// The first function of that name, depth first.
    pub(crate) fn find(&self, name: &str) -> Result<Option<Function>> {
        walk(self.list()).find_map(|module| module.find(name, false).transpose()).transpose()
    }

    pub(crate) fn keep(&self, handle: impl Send + Sync + 'static) {
        locked(&self.lent).push(Box::new(handle));
    }
}

/// Visits `roots` and all that they import, depth first and each once.
pub(super) fn walk(mut roots: Vec<Module>) -> impl Iterator<Item = Module> {
    roots.reverse();
    let mut seen = foldhash::HashSet::default();
    std::iter::from_fn(move || {
        let module = std::iter::from_fn(|| roots.pop())
            .find(|module| seen.insert(module.object().as_ptr()))?;
        roots.extend(module.imports().into_iter().rev());
        Some(module)
    })
}
