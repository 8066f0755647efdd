//! Calls of functions that are known only to read an argument, so that a read-only one needs no copy.

use smallvec::SmallVec;

use super::Function;
use crate::base::{Result, ensure, limits};
use crate::object::{Value, ValueRef};
use crate::tensor::Tensor;

impl Function {
    /// This function, given the [read-only](Tensor::is_read_only) tensors at `positions` as they are.
    ///
    /// Libraries do not say which arguments they write, so such a tensor is otherwise copied for each
    /// call. A tuple at one of the positions counts with all its tensors.
    ///
    /// ```
    /// # use packrt::{Module, Tensor};
    /// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
    /// # let module = unsafe { Module::load("tests/fixtures/modern/kernels.so")? };
    /// // SAFETY: the kernel writes only its last argument.
    /// let add = unsafe { module.function("add_f32")?.only_reading(&[0, 1]) };
    /// let (x, sum) = (Tensor::from_slice(&[2.0f32], [1])?, Tensor::from_slice(&[0.0f32], [1])?);
    /// x.make_read_only()?;
    /// add.run((&x, &x, &sum))?;
    /// assert_eq!(sum.to_vec::<f32>()?, [4.0]);
    /// # }
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Safety
    /// Neither the function nor anything that it hands those arguments on to writes to them.
    #[must_use]
    pub unsafe fn only_reading(&self, positions: &[usize]) -> Self {
        let positions = positions.to_vec();
        Self::holding(self.clone(), move |function, args| {
            let (last, given) = (positions.iter().max(), args.len());
            ensure!(
                last.is_none_or(|last| *last < given),
                TYPE,
                "only_reading: expected arguments at the positions {positions:?}, got only {given}"
            );
            call(args, |position| positions.contains(&position), |args| function.call_packed(args))
        })
    }
}

/// Calls `callee`, which never writes to the arguments at the positions that `is_only_read` picks.
#[inline]
pub(crate) fn call(
    args: &[ValueRef<'_>],
    is_only_read: impl Fn(usize) -> bool,
    callee: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> Result<Value> {
    let mut replacements = SmallVec::<[_; 4]>::new();
    for (position, arg) in args.iter().enumerate().filter(|(position, _)| is_only_read(*position)) {
        if let Some(view) = vouch(arg, 0)? {
            replacements.push((position, view));
        }
    }
    call_replacing(args, &replacements, callee)
}

/// Calls `callee` with other values at some positions.
#[inline]
pub(crate) fn call_replacing(
    args: &[ValueRef<'_>],
    replacements: &[(usize, Value)],
    callee: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> Result<Value> {
    if replacements.is_empty() {
        return callee(args);
    }
    let mut args = SmallVec::<[ValueRef<'_>; 12]>::from_slice(args);
    replacements.iter().for_each(|(position, value)| args[*position] = value.as_ref());
    callee(&args)
}

/// The value with its read-only tensors [vouched for](Tensor::vouched), if it has any.
fn vouch(value: &ValueRef<'_>, depth: usize) -> Result<Option<Value>> {
    match value.object().and_then(Tensor::downcast) {
        Some(tensor) => Ok(tensor.needs_protection().then(|| tensor.vouched().into())),
        // The call itself refuses what is nested too deep.
        None if depth > limits::NESTING => Ok(None),
        None => value.with_items_replaced(|item| vouch(item, depth + 1)),
    }
}
