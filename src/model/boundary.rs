//! What every kind of model does where its caller's values come in.

use crate::base::{Device, Result, fail};
use crate::function::Function;
use crate::function::adapt::Policy;
use crate::module::Module;

/// How a model's arguments are adapted. Each kernel call claims the tensors that it uses.
pub(super) fn input_policy(module: &Module, device: Device) -> Policy {
    Policy {
        claim: false,
        align: true,
        compact: true,
        is_model: true,
        copy_tuples: false,
        may_stage: module.may_stage(),
        write_back: true,
        upload_to: Some(device).filter(|device| !device.is_host()),
    }
}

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
