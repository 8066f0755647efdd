//! Modules that are a plain table of functions.

use std::collections::BTreeMap;

use super::{Module, ModuleKind};
use crate::base::Result;
use crate::function::Function;

struct Table {
    kind: String,
    functions: BTreeMap<String, Function>,
}

impl Module {
    /// A module of the given functions, as a [registered loader](Self::register_loader) returns.
    pub fn from_functions<Name: Into<String>>(
        kind: impl Into<String>,
        functions: impl IntoIterator<Item = (Name, Function)>,
    ) -> Self {
        let functions =
            functions.into_iter().map(|(name, function)| (name.into(), function)).collect();
        Self::new(Table { kind: kind.into(), functions })
    }

    /// A module that is listed, but that offers nothing to call.
    pub(crate) fn inert(kind: &str) -> Self {
        Self::new(Table { kind: kind.into(), functions: BTreeMap::new() })
    }
}

impl ModuleKind for Table {
    fn kind(&self) -> &str {
        &self.kind
    }

    fn function(&self, _: &Module, name: &str) -> Result<Option<Function>> {
        Ok(self.functions.get(name).cloned())
    }

    fn function_names(&self) -> Vec<String> {
        self.functions.keys().cloned().collect()
    }
}
