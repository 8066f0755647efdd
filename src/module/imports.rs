use std::collections::BTreeMap;
use std::sync::Mutex;

use super::Module;
use super::blob::Generation;
use crate::base::{Result, locked};
use crate::function::Function;

/// A handle's address, and its owner.
type LentHandle = (usize, Box<dyn Send>);

/// A module's imports. A library's code reaches them through a weak reference, since the code stays
/// mapped after its module has gone.
#[derive(Default)]
pub(crate) struct Imports {
    modules: Mutex<Vec<Module>>,
    /// What the module's code has looked up and cached without owning it.
    pub(crate) lent: Mutex<BTreeMap<(Generation, String), LentHandle>>,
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
