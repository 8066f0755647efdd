use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::{Generation, Module};
use crate::base::FastSet;
use crate::base::{Result, between_forks};
use crate::function::Function;
use crate::object::{Value, release_flat};

/// By generation, name and identity: a handle's address, and the function that it leads to.
type LentHandles = BTreeMap<(Generation, String, usize), (usize, Arc<Function>)>;

/// A module's imports. A library's code reaches them through a weak reference, since the code stays
/// mapped after its module has gone.
#[derive(Default)]
pub(crate) struct Imports {
    modules: Mutex<Vec<Module>>,
    /// What the module's code has looked up and cached without owning it.
    pub(crate) lent: Mutex<LentHandles>,
}

impl Drop for Imports {
    fn drop(&mut self) {
        let modules = self.modules.get_mut().unwrap_or_else(PoisonError::into_inner);
        release_flat(modules.drain(..).map(Value::from));
    }
}

impl Imports {
    pub(super) fn list(&self) -> Vec<Module> {
        between_forks(&self.modules, |modules| modules.clone())
    }

    /// The caller has ruled out a cycle.
    pub(super) fn add(&self, module: Module) {
        between_forks(&self.modules, |modules| modules.push(module));
    }

    /// The first function of that name, depth first.
    pub(crate) fn find(&self, name: &str) -> Result<Option<Function>> {
        walk(self.list()).find_map(|module| module.own_function(name).transpose()).transpose()
    }
}

/// Visits `roots` and all that they import, depth first and each once.
pub(super) fn walk(mut roots: Vec<Module>) -> impl Iterator<Item = Module> {
    roots.reverse();
    let mut seen = FastSet::default();
    std::iter::from_fn(move || {
        let module = std::iter::from_fn(|| roots.pop())
            .find(|module| seen.insert(module.object().as_ptr()))?;
        roots.extend(module.imports().into_iter().rev());
        Some(module)
    })
}
