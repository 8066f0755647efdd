//! Which memory several tensors have in common.

use std::ffi::c_void;
use std::ops::Range;

use smallvec::SmallVec;

use super::TensorRef;
use super::layout::Dims;
use crate::base::{Device, Result, zeroed};

/// Memory in which addresses can be compared: the host's, a device's, or one buffer of a device.
type Space = (Device, *mut c_void);

/// Where a tensor's first element is.
pub(crate) type Start = (Space, usize);

impl TensorRef<'_> {
    pub(crate) fn start(self) -> Start {
        let (device, address) = (self.device(), self.address());
        let buffer = if device.uses_descriptors() { address.handle } else { std::ptr::null_mut() };
        ((if device.is_host() { Device::CPU } else { device }, buffer), address.pointer().addr())
    }

    /// From the lowest byte of any element to the highest.
    fn reach(self) -> Result<(Space, Range<usize>)> {
        let ((space, first), span) = (self.start(), self.span()?);
        Ok((space, first.wrapping_add_signed(span.start)..first.wrapping_add_signed(span.end)))
    }

    /// Whether the two reach any of the same bytes, gaps included.
    pub(crate) fn overlaps(self, other: TensorRef<'_>) -> Result<bool> {
        if self.start().0 != other.start().0 {
            return Ok(false);
        }
        let ((_, a), (_, b)) = (self.reach()?, other.reach()?);
        Ok(a.start < b.end && b.start < a.end)
    }

    /// Whether both describe the same elements in the same way.
    pub(crate) fn is_same_view(self, other: TensorRef<'_>) -> bool {
        self.start() == other.start()
            && (self.dtype(), self.shape(), self.strides())
                == (other.dtype(), other.shape(), other.strides())
    }

    /// False if each axis steps over all that the finer ones reach.
    fn may_repeat_elements(self) -> bool {
        if self.is_contiguous() {
            return false;
        }
        let steps = self.strides().into_iter().map(isize::unsigned_abs);
        let mut axes: Dims<_> =
            steps.zip(self.shape()).filter(|(_, extent)| **extent > 1).collect();
        axes.sort_unstable();
        let widen = |reached, (step, extent): (usize, &usize)| {
            (step > reached).then(|| reached + step * (extent - 1))
        };
        axes.into_iter().try_fold(0, widen).is_none()
    }

    /// The addresses of the bytes that make up the packed elements, as runs in that order.
    fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let (first, strides) = (self.start().1, self.strides());
        let (count, len) = match self.is_contiguous() {
            true => (1, self.byte_len()),
            false => (self.len(), self.dtype().item_bits() / 8),
        };
        (0..count).map(move |mut index| {
            let mut start = first;
            for (extent, stride) in self.shape().iter().zip(&strides).rev() {
                let steps = (index % extent) as isize;
                start = start.wrapping_add_signed(steps * stride * len as isize);
                index /= extent;
            }
            start..start + len
        })
    }
}

/// The positions of tensors that may share elements, with each other or within themselves.
pub(crate) fn groups(tensors: &[TensorRef<'_>]) -> Result<Vec<SmallVec<[usize; 4]>>> {
    let mut reaches = SmallVec::<[_; 8]>::new();
    for (position, tensor) in tensors.iter().enumerate().filter(|(_, tensor)| !tensor.is_empty()) {
        let (space, reach) = tensor.reach()?;
        reaches.push(((space, reach.start), (space, reach.end), position));
    }
    reaches.sort_unstable();
    let (mut groups, mut reaches) = (Vec::new(), reaches.into_iter().peekable());
    while let Some((_, mut end, first)) = reaches.next() {
        let mut group = smallvec::smallvec![first];
        while let Some((_, further, next)) = reaches.next_if(|(start, ..)| *start < end) {
            end = end.max(further);
            SmallVec::push(&mut group, next);
        }
        if group.len() > 1 || tensors[first].may_repeat_elements() {
            groups.push(group);
        }
    }
    Ok(groups)
}

/// The bytes that are part of more than one element of some tensors.
pub(crate) struct Shared {
    lowest: usize,
    /// How many elements each byte is part of.
    uses: Vec<u8>,
}

impl Shared {
    /// `group` is one of [`groups`].
    pub(crate) fn among<'a>(group: impl Iterator<Item = TensorRef<'a>> + Clone) -> Result<Self> {
        let (mut lowest, mut end) = (usize::MAX, 0);
        for tensor in group.clone() {
            let (_, reach) = tensor.reach()?;
            (lowest, end) = (lowest.min(reach.start), end.max(reach.end));
        }
        let mut uses = zeroed::<u8>(end - lowest)?;
        for run in group.flat_map(TensorRef::runs) {
            let counts = &mut uses[run.start - lowest..run.end - lowest];
            counts.iter_mut().for_each(|count| *count = count.saturating_add(1));
        }
        Ok(Self { lowest, uses })
    }

    /// Whether two packed forms of one of the tensors differ in a shared byte.
    pub(crate) fn has_difference(&self, tensor: TensorRef<'_>, a: &[u8], b: &[u8]) -> bool {
        let mut bytes = tensor.runs().flatten().zip(a.iter().zip(b));
        bytes.any(|(address, (a, b))| a != b && self.uses[address - self.lowest] > 1)
    }
}
