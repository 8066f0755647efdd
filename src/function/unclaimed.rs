//! A Relax program in machine code calls its kernels directly, so nothing claims or adapts their tensors.
//!
//! That is safe for tensors that only the program has. This covers those that a callee has seen or made.

use std::cell::RefCell;

use super::Function;
use crate::base::{Result, catch_panic, limits};
use crate::object::{Value, ValueKind, ValueRef};
use crate::tensor::{OwnedClaim, Tensor, TensorRef, Use};

thread_local! {
    /// The claims of the innermost such program that is running on this thread.
    static CLAIMS: RefCell<Option<Vec<OwnedClaim>>> = const { RefCell::new(None) };
}

/// Runs such a program.
pub(crate) fn run(program: impl FnOnce() -> Result<Value>) -> Result<Value> {
    let outer = CLAIMS.try_with(|claims| claims.replace(Some(Vec::new())));
    let outcome = catch_panic(program);
    let _own = outer.map(|outer| CLAIMS.replace(outer));
    outcome
}

/// Makes a call from a library's code to a function that is not a built-in.
#[inline]
pub(crate) fn call_out(callee: &Function, args: &[ValueRef<'_>]) -> Result<Value> {
    // A launch on a GPU has only pointers and numbers.
    let has_objects = args.iter().any(|arg| arg.object().is_some());
    let earlier = if has_objects { release(args) } else { None };
    let result = callee.call_packed(args)?;
    if earlier.is_none() && result.view().object().is_none() {
        return Ok(result);
    }
    reclaim(args, result)
}

fn take_claims() -> Option<Vec<OwnedClaim>> {
    CLAIMS.try_with(|claims| claims.borrow_mut().as_mut().map(std::mem::take)).ok().flatten()
}

fn keep_claims(more: Vec<OwnedClaim>) {
    CLAIMS.with_borrow_mut(|claims| claims.get_or_insert_default().extend(more));
}

/// Lets the callee take slices of its arguments. `None` if no such program is running.
fn release(args: &[ValueRef<'_>]) -> Option<()> {
    let mut claims = take_claims()?;
    for tensor in args.iter().flat_map(tensors_in) {
        claims.retain(|claim| claim.storage().object() != tensor.storage().object());
    }
    claims.retain(|claim| !claim.storage().object().is_unique());
    keep_claims(claims);
    Some(())
}

fn reclaim(args: &[ValueRef<'_>], result: Value) -> Result<Value> {
    if !CLAIMS.try_with(|claims| claims.borrow().is_some()).unwrap_or(false) {
        return Ok(result);
    }
    let result = fit_for_kernels(result.view(), 0)?.unwrap_or(result);
    let seen = args.iter().chain([result.view()]).flat_map(tensors_in);
    let claims = seen.map(|tensor| OwnedClaim::new(tensor.storage(), Use::Native));
    keep_claims(claims.collect::<Result<_>>()?);
    Ok(result)
}

/// A tensor, or those in a tuple and the tuples inside it.
fn tensors_in<'a>(value: &'a ValueRef<'_>) -> Vec<&'a Tensor> {
    let (mut pending, mut found) = (vec![value], Vec::new());
    while let Some(next) = pending.pop() {
        found.extend(next.object().and_then(Tensor::downcast));
        pending.extend(next.items().unwrap_or_default().iter().map(Value::view));
    }
    found
}

/// The value with copies of the tensors that a kernel could not use, if it has any.
fn fit_for_kernels(value: &ValueRef<'_>, depth: usize) -> Result<Option<Value>> {
    if value.kind() == ValueKind::Tensor {
        let tensor: TensorRef<'_> = value.get()?;
        let fits = (tensor.is_kernel_ready() || tensor.is_empty())
            && !tensor.owner().is_some_and(Tensor::needs_protection);
        return (!fits).then(|| tensor.copy_to(tensor.device()).map(Value::from)).transpose();
    }
    limits::check_depth(depth)?;
    value.with_items_replaced(|item| fit_for_kernels(item, depth + 1))
}
