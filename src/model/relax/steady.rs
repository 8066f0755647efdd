//! Keeps the inputs of a program from `packrt-compile` as they are while it runs.
//!
//! One kernel checks an index and a later one trusts it, so nothing may change it in between.

use smallvec::SmallVec;

use crate::base::{DataType, Result};
use crate::function::reading::call_replacing;
use crate::object::{Value, ValueKind, ValueRef};
use crate::tensor::{Tensor, TensorRef, Use};

/// The types whose elements a kernel may use as positions, or count.
pub(super) const STEERING: [DataType; 3] = [DataType::I64, DataType::I32, DataType::BOOL];

/// Runs `program` on `adapted`, which is what has been made of the caller's `given`.
#[inline]
pub(super) fn call(
    given: &[ValueRef<'_>],
    adapted: &[ValueRef<'_>],
    program: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> Result<Value> {
    let (mut claims, mut copies) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
    for (position, arg) in adapted.iter().enumerate() {
        if arg.kind() != ValueKind::Tensor {
            continue;
        }
        let tensor: TensorRef<'_> = arg.get()?;
        // A claim stops packrt's own writes, but not those of a kernel or of the memory's owner.
        let may_change = STEERING.contains(&tensor.dtype())
            && !tensor.owner().is_some_and(Tensor::is_frozen)
            && given[position].get::<TensorRef<'_>>()?.start() == tensor.start();
        if may_change {
            copies.push((position, tensor.copy_to(tensor.device())?.into()));
        } else if let Some(claim) = tensor.claim(Use::CopyOut)? {
            claims.push(claim);
        }
    }
    call_replacing(adapted, &copies, program)
}
