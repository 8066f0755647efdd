//! Errors, and the checks that every state makes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use packrt::{DataType, FromValue, Result, Tensor, ValueRef};

macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        packrt::Error::new(packrt::ErrorKind::$kind, format!($($message)+))
    };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::checks::error!($($error)+)),
        }
    };
}

pub(crate) use {ensure, error};

/// A state only changes once nothing can fail, so it is whole even after a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a function whose last argument may be left out.
pub(crate) fn expect_count(args: &[ValueRef<'_>], least: usize) -> Result<()> {
    let (count, most) = (args.len(), least + 1);
    ensure!(
        count == least || count == most,
        TYPE,
        "expected {least} or {most} arguments, got {count}"
    );
    Ok(())
}

pub(crate) fn argument<'a, T: FromValue<'a>>(args: &'a [ValueRef<'_>], at: usize) -> Result<T> {
    args[at].get().map_err(|cause| cause.context(format_args!("argument {at}")))
}

pub(crate) fn expect_tensor(
    name: &str,
    tensor: &Tensor,
    dtype: DataType,
    shape: &[usize],
) -> Result<()> {
    let got = (tensor.dtype(), tensor.shape());
    ensure!(
        got == (dtype, shape),
        VALUE,
        "expected {name} to be {dtype}{shape:?}, got {}{:?}",
        got.0,
        got.1
    );
    Ok(())
}

pub(crate) fn find<T>(sequences: &BTreeMap<i64, T>, id: i64) -> Result<&T> {
    sequences.get(&id).ok_or_else(|| error!(KEY, "no sequence has the id {id}"))
}

pub(crate) fn expect_new<T>(sequences: &BTreeMap<i64, T>, id: i64) -> Result<()> {
    ensure!(!sequences.contains_key(&id), VALUE, "a sequence already has the id {id}");
    Ok(())
}

/// Checks that each sequence is named once, and has one of `count` things.
pub(crate) fn expect_one_each(ids: &[i64], count: usize, things: &str) -> Result<()> {
    ensure!(ids.len() == count, VALUE, "expected {} {things}, got {count}", ids.len());
    let mut seen = BTreeSet::new();
    for id in ids {
        ensure!(seen.insert(id), VALUE, "expected each sequence once, got {id} twice");
    }
    Ok(())
}

/// The number of tokens in a step.
pub(crate) fn batch_size(ids: &[i64], lengths: &[usize], parents: Option<&[i64]>) -> Result<usize> {
    expect_one_each(ids, lengths.len(), "lengths")?;
    ensure!(!ids.is_empty(), VALUE, "expected at least one sequence, got none");
    ensure!(!lengths.contains(&0), VALUE, "expected lengths of 1 or more, got {lengths:?}");
    let tokens = lengths.iter().fold(0usize, |total, length| total.saturating_add(*length));
    let given = parents.map_or(tokens, <[i64]>::len);
    ensure!(given == tokens, VALUE, "expected a parent for each of {tokens} tokens, got {given}");
    Ok(tokens)
}

pub(crate) fn no_step() -> packrt::Error {
    error!(RUNTIME, "no step is open; call vm.builtin.kv_state_begin_forward first")
}
