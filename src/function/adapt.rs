//! Gives native code the tensors that it assumes: claimed, aligned, and with no byte offset.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use smallvec::SmallVec;

use crate::base::{Context, Device, Result, ensure, limits};
use crate::device::DeviceState;

use crate::object::{Value, ValueKind, ValueRef, type_index as ty};
use crate::tensor::{Claim, Keeper, Tensor, TensorRef, Use};

/// What the callee needs.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    /// Native code reaches the memory directly, so slices must be ruled out for the call.
    pub(crate) claim: bool,
    /// Contiguous tensors must be aligned, with no byte offset.
    pub(crate) align: bool,
    /// Strided tensors must be made contiguous.
    pub(crate) compact: bool,
    /// The callee keeps its arguments in registers and takes tuples apart.
    pub(crate) is_model: bool,
    /// The callee may change tuples in place.
    pub(crate) copy_tuples: bool,
    pub(crate) may_stage: bool,
    /// The callee may write to its arguments.
    pub(crate) write_back: bool,
    /// Host tensors must be copied to this device.
    pub(crate) upload_to: Option<Device>,
}

impl Policy {
    pub(crate) const UNCHANGED: Self = Self {
        claim: true,
        align: false,
        compact: false,
        is_model: false,
        copy_tuples: false,
        may_stage: true,
        write_back: true,
        upload_to: None,
    };
}

/// A copy that stands in for an argument during the call.
struct Staged<'a> {
    original: TensorRef<'a>,
    copy: Tensor,
    /// Of the copy as it was made. The original cannot serve, as others may write to it meanwhile.
    digest: Option<u64>,
}

struct Adapter<'a> {
    policy: Policy,
    claims: SmallVec<[Claim<'a>; 12]>,
    staged: Vec<Staged<'a>>,
}

/// Calls `native` with `args`, replacing those that `policy` does not allow as they are.
#[inline]
pub(crate) fn call(
    args: &[ValueRef<'_>],
    policy: Policy,
    native: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> Result<Value> {
    // Usually every argument is plain data or a tensor of ours that is ready as it is.
    let mut claims = SmallVec::<[Claim<'_>; 12]>::new();
    for arg in args.iter().filter(|arg| arg.raw.type_index >= ty::TENSOR_POINTER) {
        let ours =
            arg.object().filter(|_| arg.raw.type_index == ty::TENSOR).and_then(Tensor::downcast);
        let ready =
            ours.filter(|tensor| tensor.as_ref().is_kernel_ready() && policy.upload_to.is_none());
        match ready.map(|tensor| policy.claim.then(|| tensor.storage().access.claim(Use::Native))) {
            Some(Some(Ok(claim))) => claims.push(claim),
            Some(None) => {}
            _ => return call_adapted(args, policy, native),
        }
    }
    native(args)
}

#[inline(never)]
fn call_adapted(
    args: &[ValueRef<'_>],
    policy: Policy,
    native: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> Result<Value> {
    let mut adapter = Adapter { policy, claims: SmallVec::new(), staged: Vec::new() };
    let mut replacements = SmallVec::<[(usize, Value); 4]>::new();
    for (position, arg) in args.iter().enumerate() {
        if arg.raw.type_index >= ty::TENSOR_POINTER
            && let Some(replacement) =
                adapter.adapt(arg, 0).context(|| format!("argument {position}"))?
        {
            replacements.push((position, replacement));
        }
    }
    if replacements.is_empty() {
        return native(args);
    }
    let mut adapted = SmallVec::<[ValueRef<'_>; 12]>::from_slice(args);
    for (position, replacement) in &replacements {
        adapted[*position] = match args[*position].raw.type_index {
            // What was only lent must not be kept by the callee either.
            ty::TENSOR_POINTER if !policy.is_model => replacement.get::<TensorRef<'_>>()?.lent(),
            _ => replacement.as_ref(),
        };
    }
    adapter.finish(native(&adapted)?)
}

impl<'a> Adapter<'a> {
    #[inline]
    fn adapt(&mut self, value: &'a ValueRef<'_>, depth: usize) -> Result<Option<Value>> {
        if value.raw.type_index == ty::TENSOR
            && let Some(tensor) = value.object().and_then(Tensor::downcast)
        {
            return self.adapt_tensor(value, tensor.as_ref(), depth);
        }
        self.adapt_other(value, depth)
    }

    fn adapt_other(&mut self, value: &'a ValueRef<'_>, depth: usize) -> Result<Option<Value>> {
        let limit = limits::NESTING;
        ensure!(depth <= limit, RECURSION, "tuples are nested more than {limit} deep");
        let replacement = match value.kind() {
            ValueKind::Tensor => self.adapt_tensor(value, value.get()?, depth)?,
            ValueKind::Tuple => self.adapt_items(value.get()?, depth + 1)?,
            ValueKind::Map => {
                for item in value.entries()?.into_iter().flat_map(|(key, item)| [key, item]) {
                    self.adapt(item.view(), depth + 1)?;
                }
                None
            }
            _ => None,
        };
        match replacement {
            // The callee must not take an object that our caller may still be borrowing.
            None if value.raw.type_index == ty::MOVABLE_OBJECT => value.keep().map(Some),
            _ => Ok(replacement),
        }
    }

    fn adapt_items(&mut self, items: &'a [Value], depth: usize) -> Result<Option<Value>> {
        let mut rebuilt = self.policy.copy_tuples.then(|| SmallVec::<[Value; 4]>::from(items));
        for (index, item) in items.iter().enumerate() {
            if let Some(replacement) = self.adapt(item.view(), depth)? {
                rebuilt.get_or_insert_with(|| items.into())[index] = replacement;
            }
        }
        rebuilt.map(|items| Value::array(items.into_iter().map(Ok))).transpose()
    }

    #[inline]
    fn adapt_tensor(
        &mut self,
        value: &ValueRef<'_>,
        tensor: TensorRef<'a>,
        depth: usize,
    ) -> Result<Option<Value>> {
        let policy = self.policy;
        if policy.claim {
            self.claims.extend(tensor.claim(Use::Native)?);
        }
        if let Some(device) = policy.upload_to.filter(|_| tensor.device().is_host()) {
            DeviceState::of(device)?.count_staged(tensor.byte_len());
            return Ok(Some(tensor.copy_to(device)?.into()));
        }
        // Only hand-written kernels look inside containers, and they assume nothing.
        let unconcerned = !policy.align || depth > 0 && !policy.is_model;
        if unconcerned || tensor.is_kernel_ready() && (!policy.is_model || value.object().is_some())
        {
            return Ok(None);
        }
        self.replace_tensor(value, tensor).map(|replacement| replacement.map(Value::from))
    }

    #[inline(never)]
    fn replace_tensor(
        &mut self,
        value: &ValueRef<'_>,
        tensor: TensorRef<'a>,
    ) -> Result<Option<Tensor>> {
        if !self.policy.compact && !tensor.is_contiguous() {
            return Ok(None);
        }
        let folded = match value.object() {
            Some(_) => value.get::<Tensor>()?.folded()?,
            // A model's result or a callback could keep a wrapper of lent memory.
            None if self.policy.is_model => None,
            // SAFETY: the wrapper is only lent on, and goes when the call ends.
            None => unsafe { tensor.wrap(Keeper::Nobody, false) }.folded()?,
        };
        folded.map_or_else(|| self.stage(tensor), Ok).map(Some)
    }

    fn stage(&mut self, original: TensorRef<'a>) -> Result<Tensor> {
        ensure!(
            self.policy.may_stage,
            VALUE,
            "expected a contiguous tensor aligned to 64 bytes, as staging is forbidden; got one at {:?}",
            original.address().pointer()
        );
        // An in-place call must see one tensor in both positions.
        if let Some(twin) = self.staged.iter().find(|staged| staged.original.is_same_view(original))
        {
            return Ok(twin.copy.clone());
        }
        if self.policy.write_back && !self.policy.claim {
            self.claims.extend(original.claim(Use::Native)?);
        }
        let copy = original.copy_to(original.device())?;
        DeviceState::of(original.device())?.count_staged(original.byte_len());
        if self.policy.write_back {
            self.staged.push(Staged { original, digest: digest(&copy)?, copy: copy.clone() });
        }
        Ok(copy)
    }

    /// Writes back the copies that the callee changed.
    fn finish(&self, result: Value) -> Result<Value> {
        for Staged { original, copy, digest: before } in &self.staged {
            let read_only = original.owner().is_some_and(Tensor::is_read_only);
            if before
                .map_or(Ok(read_only), |before| digest(copy).map(|after| after == Some(before)))?
            {
                continue;
            }
            ensure!(!read_only, VALUE, "the function wrote to a read-only tensor");
            let _claim = copy.as_ref().claim(Use::Native)?;
            // SAFETY: the sizes are equal, and both tensors are claimed.
            unsafe { original.transfer(copy.as_ref()) }?;
        }
        let returned =
            self.staged.iter().find(|staged| result.view().object() == Some(staged.copy.object()));
        Ok(returned
            .and_then(|staged| staged.original.owner())
            .map_or(result, |original| original.clone().into()))
    }
}

/// A randomly keyed hash of a staged copy. A device's memory gets none: the host would have to wait.
fn digest(copy: &Tensor) -> Result<Option<u64>> {
    static KEY: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    if !copy.device().is_host() {
        return Ok(None);
    }
    let _claim = copy.as_ref().claim(Use::CopyOut)?;
    // SAFETY: the copy is compact pooled memory, and the claim keeps safe writers away.
    Ok(Some(KEY.hash_one(unsafe {
        std::slice::from_raw_parts(copy.as_ptr().cast::<u8>(), copy.byte_len())
    })))
}
