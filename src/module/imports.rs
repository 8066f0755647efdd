use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use once_cell::race::OnceBox;

use super::{Generation, Module};
use crate::base::FastSet;
use crate::base::{Result, between_forks};
use crate::function::Function;
use crate::function::holdings::{Holdings, Holds};
use crate::function::registry::{self, Callee};
use crate::object::{Value, release_flat};

/// By generation, name and identity: a handle's address, and the function that it leads to.
type LentHandles = BTreeMap<(Generation, String, usize), (usize, Arc<Function>)>;

/// A module's imports. A library's code reaches them through a weak reference, since the code stays
/// mapped after its module has gone.
#[derive(Default)]
pub(crate) struct Imports {
    modules: Mutex<Vec<Module>>,
    /// If the module is [sealed](super::sealed), what its code finds in place of `modules`.
    sealed: OnceBox<Vec<Module>>,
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

    /// Fixes what the module's code can call: these imports, and the original built-ins.
    pub(super) fn seal(&self) {
        self.sealed.get_or_init(|| Box::new(self.list()));
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.sealed.get().is_some()
    }

    /// Replaces what everything else sees.
    pub(super) fn show(&self, shown: Vec<Module>) {
        let _hidden = between_forks(&self.modules, |modules| std::mem::replace(modules, shown));
    }

    /// The first function of that name, depth first.
    pub(crate) fn find(&self, name: &str) -> Result<Option<Function>> {
        find_in(self.list(), name)
    }

    /// What the module's own code calls by `name`.
    pub(crate) fn callee(&self, name: &str) -> Result<Option<Callee>> {
        let Some(sealed) = self.sealed.get() else {
            return Ok(registry::callee(name, self.find(name)?));
        };
        let own = find_in(sealed.clone(), name)?.map(Callee::Imported);
        Ok(own.or_else(|| registry::original(name).map(Callee::BuiltIn)))
    }
}

impl Holds for Imports {
    fn declare(&self, held: &mut Holdings) {
        self.list().declare(held);
        let lent = |lent: &mut LentHandles| lent.values().map(|(_, it)| it.clone()).collect();
        Vec::declare(&between_forks(&self.lent, lent), held);
    }
}

fn find_in(modules: Vec<Module>, name: &str) -> Result<Option<Function>> {
    walk(modules).find_map(|module| module.own_function(name).transpose()).transpose()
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
