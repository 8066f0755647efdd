//! Linking a model to the functions that it calls by name.

use crate::base::{Result, fail};
use crate::function::Function;

/// Finds every name, or else reports all those that are missing.
pub(super) fn resolve_all<'a>(
    names: impl Iterator<Item = &'a str>,
    find: impl Fn(&str) -> Result<Option<Function>>,
) -> Result<Vec<Function>> {
    let (mut found, mut missing) = (Vec::new(), Vec::new());
    for name in names {
        match find(name)? {
            Some(function) => found.push(function),
            None => missing.push(name),
        }
    }
    missing.sort_unstable();
    missing.dedup();
    if !missing.is_empty() {
        fail!(
            UNSUPPORTED,
            "it calls functions that neither its library nor the registry has: {}",
            missing.join(", ")
        );
    }
    Ok(found)
}
