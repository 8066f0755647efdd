//! Gives native code the tensors that it assumes: claimed, aligned, writable, and with no byte offset.

use smallvec::SmallVec;

pub(crate) use super::recipient::{Copies, Homes, Recipient};
use super::staging::Staging;
use crate::base::{Context, Device, FastSet, Result, ensure, fail, limits};
use crate::object::{Value, ValueKind, ValueRef, type_index as ty};
use crate::tensor::{Claim, Keeper, Tensor, TensorRef, Use};

struct Adapter<'a> {
    recipient: Recipient<'a>,
    claims: SmallVec<[Claim<'a>; 12]>,
    staging: Staging<'a>,
    /// The argument that is being adapted, and how many tensors of it have been.
    place: (usize, usize),
    /// The device of the first tensor that is not on the host.
    gpu: Option<Device>,
}

/// Calls `native` with `args`, replacing those that `recipient` cannot take as they are.
#[inline]
pub(crate) fn call(
    args: &[ValueRef<'_>],
    recipient: Recipient<'_>,
    native: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> Result<Value> {
    call_checking(args, recipient, || Ok(()), native)
}

/// Like [`call`]. `check` runs first, unless the arguments are all plain data or tensors that are ready.
#[inline(always)]
pub(crate) fn call_checking(
    args: &[ValueRef<'_>],
    recipient: Recipient<'_>,
    check: impl FnOnce() -> Result<()>,
    native: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> Result<Value> {
    // Usually every argument is plain data or a tensor of ours that is ready as it is.
    let (mut claims, mut gpu) = (SmallVec::<[Claim<'_>; 12]>::new(), None);
    for arg in args.iter().filter(|arg| arg.raw.type_index >= ty::TENSOR_POINTER) {
        let ours =
            arg.object().filter(|_| arg.raw.type_index == ty::TENSOR).and_then(Tensor::downcast);
        let stays = |tensor: &Tensor| recipient.uploads().is_none() || !tensor.device().is_host();
        let Some(ready) =
            ours.filter(|tensor| recipient.accepts_layout(tensor.as_ref()) && stays(tensor))
        else {
            match TensorRef::aligned_on_gpu(arg)
                .filter(|_| matches!(recipient, Recipient::Kernel(_)))
            {
                Some(device) => _ = gpu.get_or_insert(device),
                None => return call_adapted(args, recipient, check, native),
            }
            continue;
        };
        if !ready.device().is_host() {
            gpu.get_or_insert(ready.device());
        }
        let (access, is_read_only) = (&ready.storage().access, ready.is_read_only());
        if is_read_only && recipient.endangers(ready) {
            return call_adapted(args, recipient, check, native);
        }
        if recipient.claims() && !access.needs_no_native_claim() {
            match access.claim_native(is_read_only) {
                Ok(claim) => claims.push(claim),
                Err(_) => return call_adapted(args, recipient, check, native),
            }
        }
    }
    recipient.run(gpu, || native(args))
}

#[inline(never)]
fn call_adapted(
    args: &[ValueRef<'_>],
    recipient: Recipient<'_>,
    check: impl FnOnce() -> Result<()>,
    native: impl FnOnce(&[ValueRef<'_>]) -> Result<Value>,
) -> Result<Value> {
    check()?;
    let mut adapter = Adapter {
        recipient,
        claims: SmallVec::new(),
        staging: Staging::default(),
        place: (0, 0),
        gpu: None,
    };
    let mut replacements = SmallVec::<[(usize, Value); 4]>::new();
    for (position, arg) in args.iter().enumerate() {
        adapter.place = (position, 0);
        if arg.raw.type_index >= ty::TENSOR_POINTER
            && let Some(replacement) =
                adapter.adapt(arg, 0).context(|| format!("argument {position}"))?
        {
            replacements.push((position, replacement));
        }
    }
    if replacements.is_empty() {
        return recipient.run(adapter.gpu, || native(args));
    }
    let mut adapted = SmallVec::<[ValueRef<'_>; 12]>::from_slice(args);
    for (position, replacement) in &replacements {
        adapted[*position] = match args[*position].raw.type_index {
            // What was only lent must not be kept by the callee either.
            ty::TENSOR_POINTER if !recipient.is_model() => {
                replacement.get::<TensorRef<'_>>()?.lent()
            }
            _ => replacement.as_ref(),
        };
    }
    let outcome = recipient.run(adapter.gpu, || native(&adapted));
    drop(adapted);
    drop(replacements);
    adapter.staging.finish(args, outcome)
}

impl<'a> Adapter<'a> {
    #[inline]
    fn adapt(&mut self, value: &'a ValueRef<'a>, depth: usize) -> Result<Option<Value>> {
        if value.raw.type_index == ty::TENSOR
            && let Some(tensor) = value.object().and_then(Tensor::downcast)
        {
            return self.adapt_tensor(value, tensor.as_ref(), depth);
        }
        self.adapt_other(value, depth)
    }

    fn adapt_other(&mut self, value: &'a ValueRef<'a>, depth: usize) -> Result<Option<Value>> {
        limits::check_depth(depth)?;
        let replacement = match value.kind() {
            ValueKind::Tensor => self.adapt_tensor(value, value.get()?, depth)?,
            ValueKind::Tuple => self.adapt_items(value.get()?, depth + 1)?,
            ValueKind::Map => self.adapt_entries(&value.entries()?, depth + 1)?,
            _ if !self.recipient.is_model() && holds_protected(value)? => fail!(
                VALUE,
                "expected no read-only tensor in a List or a Dict, where the function could write to it; pass a copy"
            ),
            _ => None,
        };
        match replacement {
            // The callee must not take an object that our caller may still be borrowing.
            None if value.raw.type_index == ty::MOVABLE_OBJECT => value.keep().map(Some),
            _ => Ok(replacement),
        }
    }

    fn adapt_items(&mut self, items: &'a [Value], depth: usize) -> Result<Option<Value>> {
        let mut rebuilt = None::<SmallVec<[Value; 4]>>;
        for (index, item) in items.iter().enumerate() {
            if let Some(replacement) = self.adapt(item.view(), depth)? {
                rebuilt.get_or_insert_with(|| items.into())[index] = replacement;
            }
        }
        rebuilt.map(|items| Value::array(items.into_iter().map(Ok))).transpose()
    }

    fn adapt_entries(
        &mut self,
        entries: &[(&'a Value, &'a Value)],
        depth: usize,
    ) -> Result<Option<Value>> {
        // Only hand-written code looks inside a map, and it assumes nothing.
        let recipient = std::mem::replace(&mut self.recipient, Recipient::Callback);
        let mut rebuilt = None::<Vec<[Value; 2]>>;
        for (index, (key, item)) in entries.iter().enumerate() {
            for (side, part) in [*key, *item].into_iter().enumerate() {
                if let Some(replacement) = self.adapt(part.view(), depth)? {
                    let pairs = entries.iter().map(|&(key, item)| [key.clone(), item.clone()]);
                    rebuilt.get_or_insert_with(|| pairs.collect())[index][side] = replacement;
                }
            }
        }
        self.recipient = recipient;
        rebuilt.map(|pairs| Value::map(pairs.into_iter().map(|pair| Ok(pair.into())))).transpose()
    }

    #[inline]
    fn adapt_tensor(
        &mut self,
        value: &'a ValueRef<'a>,
        tensor: TensorRef<'a>,
        depth: usize,
    ) -> Result<Option<Value>> {
        let (recipient, (position, earlier)) = (self.recipient, self.place);
        self.place.1 += 1;
        if !tensor.device().is_host() {
            self.gpu.get_or_insert(tensor.device());
        }
        if recipient.claims() {
            self.claims.extend(tensor.claim(Use::Native)?);
        }
        let home = recipient.uploads().map(|homes| homes.of(position, earlier));
        if let Some(device) = home.filter(|home| tensor.device().is_host() && !home.is_host()) {
            return self.stage(value, tensor, device).map(|copy| Some(copy.into()));
        }
        if tensor.owner().is_some_and(|owner| recipient.endangers(owner)) {
            ensure!(
                recipient.copies() != Some(Copies::Forbidden),
                VALUE,
                "expected a writable tensor, as staging is forbidden; use `only_reading` if the function does not write to this one"
            );
            return self.stage(value, tensor, tensor.device()).map(|copy| Some(copy.into()));
        }
        let suits = match recipient {
            Recipient::Callback => true,
            // A model's result or a callback could keep a wrapper of lent memory.
            _ if recipient.is_model() => tensor.is_kernel_ready() && value.object().is_some(),
            // Only hand-written code looks inside containers, and it assumes nothing.
            _ => depth > 0 || recipient.accepts_layout(tensor),
        };
        if suits {
            return Ok(None);
        }
        self.replace_tensor(value, tensor).map(|replacement| replacement.map(Value::from))
    }

    #[inline(never)]
    fn replace_tensor(
        &mut self,
        value: &'a ValueRef<'a>,
        tensor: TensorRef<'a>,
    ) -> Result<Option<Tensor>> {
        let checks_strides = matches!(self.recipient, Recipient::Kernel(_));
        let copies = self.recipient.copies().filter(|_| !checks_strides || tensor.is_contiguous());
        let alignment = if copies.is_some() { self.recipient.alignment() } else { 1 };
        let folded = match value.object() {
            _ if copies.is_none() && tensor.raw().byte_offset == 0 && !tensor.is_empty() => None,
            Some(_) => value.get::<Tensor>()?.folded(alignment)?,
            None if self.recipient.is_model() => None,
            // SAFETY: the wrapper is only lent on, and goes when the call ends.
            None => unsafe { tensor.wrap(Keeper::Nobody, false) }.folded(alignment)?,
        };
        let Some(copies) = copies.filter(|_| folded.is_none()) else {
            return Ok(folded);
        };
        ensure!(
            copies == Copies::Allowed,
            VALUE,
            "expected a contiguous tensor aligned to {alignment} bytes, as staging is forbidden; got one at {:?}",
            tensor.address().pointer()
        );
        self.stage(value, tensor, tensor.device()).map(Some)
    }

    fn stage(
        &mut self,
        value: &'a ValueRef<'a>,
        tensor: TensorRef<'a>,
        device: Device,
    ) -> Result<Tensor> {
        // These write to no input, so there is nothing to compare or to write back.
        if let Recipient::Graph(_) | Recipient::Described(..) = self.recipient {
            return super::staging::counted_copy(tensor, device);
        }
        let (position, counted) = self.place;
        self.staging.copy((position, counted - 1), value, tensor, device)
    }
}

/// Whether a list or a dictionary, whose items cannot be replaced for a call, has a read-only tensor in it.
fn holds_protected(value: &ValueRef<'_>) -> Result<bool> {
    if value.as_list().is_none() && value.as_dict().is_none() {
        return Ok(false);
    }
    let (mut pending, mut seen) = (vec![value.keep()?], FastSet::default());
    while let Some(next) = pending.pop() {
        let Some(object) = next.view().object() else { continue };
        if Tensor::downcast(object).is_some_and(Tensor::needs_protection) {
            return Ok(true);
        } else if seen.insert(object.as_ptr()) {
            pending.extend(next.view().contents());
        }
    }
    Ok(false)
}
