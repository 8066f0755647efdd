//! Copies between two layouts in host memory.

use super::layout::Dims;

#[derive(Clone, Copy)]
struct Axis {
    extent: usize,
    /// In bytes.
    from_step: isize,
    to_step: isize,
}

/// Copies each element of a non-empty `shape`. Strides count elements of `item` bytes.
///
/// # Safety
/// Both layouts reach only valid memory, and share none of it.
pub(super) unsafe fn copy(
    shape: &[usize],
    item: usize,
    from: (*const u8, &[isize]),
    to: (*mut u8, &[isize]),
) {
    // Axes that are compact on both sides merge into one run of bytes.
    let mut run = item;
    let mut axes = Dims::<Axis>::new();
    for ((&extent, from), to) in
        shape.iter().zip(from.1).zip(to.1).rev().filter(|((extent, _), _)| **extent > 1)
    {
        let (from_step, to_step) = (from * item as isize, to * item as isize);
        if axes.is_empty() && from_step == run as isize && to_step == run as isize {
            run *= extent;
        } else {
            axes.push(Axis { extent, from_step, to_step });
        }
    }
    // SAFETY: `axes` and `run` reach the same bytes as the two layouts, which the caller vouches
    // are valid and apart.
    unsafe { copy_axes(&axes, run, from.0, to.0) }
}

/// # Safety
/// Each run of `run` bytes that `axes` reach from `from` and from `to` is valid, and the two sides
/// share none. `axes` starts with the innermost.
unsafe fn copy_axes(axes: &[Axis], run: usize, from: *const u8, to: *mut u8) {
    let Some((axis, inner)) = axes.split_last() else {
        // SAFETY: with no axis left, each layout is `run` bytes, valid and apart from the other.
        return unsafe { from.copy_to_nonoverlapping(to, run) };
    };
    let starts = (0..axis.extent as isize).map(|index| {
        (from.wrapping_offset(index * axis.from_step), to.wrapping_offset(index * axis.to_step))
    });
    // SAFETY: each pair starts the part of both layouts at one index of this axis, so it is valid
    // and apart as they are. Constant sizes compile to plain moves.
    unsafe {
        match (inner, run) {
            ([], 1) => starts.for_each(|(from, to)| from.copy_to_nonoverlapping(to, 1)),
            ([], 2) => starts.for_each(|(from, to)| from.copy_to_nonoverlapping(to, 2)),
            ([], 4) => starts.for_each(|(from, to)| from.copy_to_nonoverlapping(to, 4)),
            ([], 8) => starts.for_each(|(from, to)| from.copy_to_nonoverlapping(to, 8)),
            _ => starts.for_each(|(from, to)| copy_axes(inner, run, from, to)),
        }
    }
}
