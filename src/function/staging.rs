//! Copies that take the place of arguments for one call.
//!
//! Such a copy never changes what the program observes. What the callee wrote is written back, and a
//! result that views the copy becomes a view of the argument. Where that cannot be done, because the
//! callee kept the copy or wrote to memory that several arguments share, the call is an error.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use smallvec::SmallVec;

use crate::base::{Device, Error, Result, error, limits};
use crate::device::DeviceState;
use crate::device::pool::Purpose;
use crate::object::{Value, ValueKind, ValueRef};
use crate::parallel;
use crate::tensor::{Tensor, TensorRef, Use, overlap};

/// From this many bytes on, a copy takes longer than waking the workers.
const LEAST_FOR_THREADS: usize = 2 << 20;

/// An argument's position, and how many tensors come before one inside it.
type Place = (usize, usize);

struct Staged<'a> {
    position: usize,
    argument: &'a ValueRef<'a>,
    original: TensorRef<'a>,
    copy: Tensor,
    /// A host argument as it was copied. It cannot serve itself, as others may write to it meanwhile.
    before: Option<Tensor>,
    is_in_result: bool,
}

#[derive(Default)]
pub(super) struct Staging<'a> {
    staged: Vec<Staged<'a>>,
    /// Positions in `staged`, by the device of the copy and the first element of the original.
    by_start: BTreeMap<(Device, overlap::Start), SmallVec<[usize; 2]>>,
    /// In ascending order.
    copied: Vec<Place>,
}

/// A compact copy, which counts as staged on `device`.
pub(super) fn counted_copy(original: TensorRef<'_>, device: Device) -> Result<Tensor> {
    let is_flat = device.is_host() && original.device().is_host() && original.is_contiguous();
    let copy = match is_flat && original.byte_len() >= LEAST_FOR_THREADS {
        true => copy_on_threads(original, device)?,
        false => original.copy_to(device)?,
    };
    DeviceState::of(device)?.count_staged(original.byte_len());
    Ok(copy)
}

/// `original` is contiguous, and both it and `device` are on the host.
fn copy_on_threads(original: TensorRef<'_>, device: Device) -> Result<Tensor> {
    let (shape, bytes) = (original.shape(), original.byte_len());
    let copy = Tensor::allocate(shape, original.dtype(), device, Purpose::InStreamOrder)?;
    let _claim = original.claim(Use::CopyOut)?;
    let [from, to] = [original, copy.as_ref()].map(|it| AtomicPtr::new(it.address().pointer()));
    parallel::launch(None, |task| {
        let (share, from, to) = (task.share_of(bytes), from.load(Relaxed), to.load(Relaxed));
        // SAFETY: both have `bytes` bytes, the copy is new, and no two shares overlap. The claim
        // rules out a mutable slice of the original.
        unsafe { from.add(share.start).copy_to_nonoverlapping(to.add(share.start), share.len()) };
        Ok(())
    })?;
    Ok(copy)
}

impl<'a> Staging<'a> {
    /// What the callee gets in place of `original`.
    pub(super) fn copy(
        &mut self,
        place: Place,
        argument: &'a ValueRef<'a>,
        original: TensorRef<'a>,
        device: Device,
    ) -> Result<Tensor> {
        self.copied.push(place);
        // An in-place call must see the same memory in both positions.
        let same_start = self.by_start.entry((device, original.start())).or_default();
        for Staged { original: other, copy, .. } in same_start.iter().map(|at| &self.staged[*at]) {
            if other.is_same_view(original) {
                return Ok(copy.clone());
            } else if other.is_contiguous()
                && original.is_contiguous()
                && other.byte_len() >= original.byte_len()
            {
                return copy.view(original.shape(), original.dtype(), 0);
            }
        }
        same_start.push(self.staged.len());
        let before = original.device().is_host().then(|| original.copy_to(Device::CPU));
        let before = before.transpose()?;
        let copy = counted_copy(before.as_ref().map_or(original, Tensor::as_ref), device)?;
        let (kept, is_in_result) = (copy.clone(), false);
        self.staged.push(Staged {
            position: place.0,
            argument,
            original,
            copy: kept,
            before,
            is_in_result,
        });
        Ok(copy)
    }

    /// Ends the call. What the callee wrote reaches the arguments even if it failed afterwards.
    pub(super) fn finish(
        mut self,
        args: &'a [ValueRef<'a>],
        outcome: Result<Value>,
    ) -> Result<Value> {
        if self.staged.is_empty() {
            return outcome;
        }
        let written = self
            .refuse_shared_writes(args)
            .and_then(|()| self.staged.iter().map(write_back).fold(Ok(()), Result::and));
        let mut result = outcome?;
        written?;
        if result.view().object().is_some() {
            let storages = self.staged.iter().map(|staged| storage_address(&staged.copy));
            if let Some(rebased) = self.rebase(result.view(), &storages.zip(0..).collect(), 0)? {
                result = rebased;
            }
        }
        match self.staged.iter().find(|staged| staged.was_kept()) {
            Some(staged) => Err(staged.refusal("the function kept it")),
            None => Ok(result),
        }
    }

    /// Fails if an element that several arguments share has changed in only some of their places.
    fn refuse_shared_writes(&self, args: &'a [ValueRef<'a>]) -> Result<()> {
        let mut all: SmallVec<[_; 8]> = self.staged.iter().map(|staged| staged.original).collect();
        for (position, arg) in args.iter().enumerate() {
            let mut places = (0..).map(|earlier| (position, earlier));
            each_tensor(arg, &mut |tensor| {
                let was_copied =
                    places.next().is_some_and(|place| self.copied.binary_search(&place).is_ok());
                all.extend((!was_copied).then_some(tensor));
            })?;
        }
        for group in overlap::groups(&all)? {
            let mut shared = None;
            for staged in group.iter().filter_map(|member| self.staged.get(*member)) {
                let (copy, original) = (staged.copy.to_bytes()?, staged.original.to_bytes()?);
                if copy == original {
                    continue;
                }
                let shared = match &mut shared {
                    Some(shared) => shared,
                    None => shared.insert(overlap::Shared::among(group.iter().map(|at| all[*at]))?),
                };
                if shared.has_difference(staged.original, &copy, &original) {
                    return Err(staged.refusal("the function wrote to memory that it shares"));
                }
            }
        }
        Ok(())
    }

    /// A replacement for a result that views one of the copies, or holds such a view.
    fn rebase(
        &mut self,
        value: &ValueRef<'_>,
        by_storage: &BTreeMap<usize, usize>,
        depth: usize,
    ) -> Result<Option<Value>> {
        if let Some(tensor) = value.object().and_then(Tensor::downcast) {
            let Some(&at) = by_storage.get(&storage_address(tensor)) else { return Ok(None) };
            let view = self.staged[at].same_view_of_argument(tensor);
            self.staged[at].is_in_result |= view.is_none();
            return Ok(view.map(Value::from));
        }
        limits::check_depth(depth)?;
        value.with_items_replaced(|item| self.rebase(item, by_storage, depth + 1))
    }
}

/// Visits the tensors in an argument in the order in which it was adapted, which has checked its depth.
fn each_tensor<'a>(value: &'a ValueRef<'a>, visit: &mut impl FnMut(TensorRef<'a>)) -> Result<()> {
    match value.kind() {
        ValueKind::Tensor => value.get().map(visit),
        ValueKind::Tuple => {
            value.get::<&[Value]>()?.iter().try_for_each(|item| each_tensor(item.view(), visit))
        }
        ValueKind::Map => {
            let mut items = value.entries()?.into_iter().flat_map(|(key, item)| [key, item]);
            items.try_for_each(|item| each_tensor(item.view(), visit))
        }
        _ => Ok(()),
    }
}

fn storage_address(tensor: &Tensor) -> usize {
    tensor.storage().object().as_ptr().addr()
}

fn write_back(staged: &Staged<'_>) -> Result<()> {
    let Staged { position, original, copy, before, .. } = staged;
    let is_read_only = original.owner().is_some_and(Tensor::is_read_only);
    let refusal = || error!(VALUE, "argument {position}: the function wrote to a read-only tensor");
    let Some(before) = before else {
        // Finding out whether a device's copy has changed makes the host wait.
        if original.owner().is_some_and(Tensor::needs_protection) {
            return (copy.to_bytes()? == original.to_bytes()?).then_some(()).ok_or_else(refusal);
        }
        let _claims = (original.claim(Use::Native)?, copy.as_ref().claim(Use::Native)?);
        // SAFETY: the copy was made with the original's size, and both are claimed.
        return if is_read_only { Ok(()) } else { unsafe { original.transfer(copy.as_ref()) } };
    };
    let downloaded = (!copy.device().is_host()).then(|| copy.copy_to(Device::CPU)).transpose()?;
    let after = downloaded.as_ref().unwrap_or(copy);
    let _claim = after.as_ref().claim(Use::CopyOut)?;
    // SAFETY: both are compact host tensors from the pool. Nothing else has seen `before`, and the
    // claim keeps safe writers from `after`.
    let (before, after) = unsafe { (before.host_bytes(), after.host_bytes()) };
    if before == after {
        return Ok(());
    } else if is_read_only {
        return Err(refusal());
    }
    let _claim = original.claim(Use::Native)?;
    // SAFETY: both slices are packed copies of the original, and the claim rules out slices of it.
    unsafe { original.apply_changes(before, after) }
}

impl Staged<'_> {
    /// What `view` of the copy would have been without the copy, if the argument can be viewed so.
    fn same_view_of_argument(&self, view: &Tensor) -> Option<Tensor> {
        // A model's results stay on its device.
        let original: Tensor =
            self.argument.get().ok().filter(|_| self.original.device() == self.copy.device())?;
        if view.as_ref().is_same_view(self.copy.as_ref()) {
            return Some(original);
        }
        let offset = |tensor: &Tensor| tensor.as_ref().address().pointer().addr();
        let lead = offset(view).checked_sub(offset(&self.copy)).filter(|_| view.is_contiguous())?;
        original.view(view.shape(), view.dtype(), lead).ok()
    }

    fn was_kept(&self) -> bool {
        // A stream holds on to a device's storage for a while, so only the tensor itself tells there.
        let is_held = !self.copy.object().is_unique()
            || self.copy.device().is_host() && !self.copy.storage().object().is_unique();
        // Of a tensor that was only lent, a copy is all that can be kept.
        is_held && !self.is_in_result && self.argument.object().is_some()
    }

    #[cold]
    fn refusal(&self, event: &str) -> Error {
        let (position, device) = (self.position, self.copy.device());
        let reason = match self.original {
            original if original.device() != device => format!("on {}", original.device()),
            original if original.owner().is_some_and(Tensor::needs_protection) => {
                "read-only".into()
            }
            original if !original.is_contiguous() => "strided".into(),
            _ => "misaligned".into(),
        };
        error!(
            VALUE,
            "argument {position} is {reason} and had to be copied for the call, but {event}; pass a \
             tensor of its own on {device}, as `copy_to` (in Python, `packrt.tensor`) makes"
        )
    }
}
