//! Block sizes: multiples of 128 up to 1 KiB, then four steps to each doubling.

use crate::device::ALLOCATION_ALIGNMENT as GRANULE;

pub(super) const STEPS_PER_DOUBLING: usize = 4;
const LINEAR_CLASSES: usize = 8;
const LINEAR_LIMIT: usize = LINEAR_CLASSES * GRANULE;

/// The smallest class that holds `bytes`, which is at most `isize::MAX`.
#[inline]
pub(super) fn class_of(bytes: usize) -> usize {
    let last = bytes.saturating_sub(1);
    if last < LINEAR_LIMIT {
        return last / GRANULE;
    }
    let doublings = (last.ilog2() - LINEAR_LIMIT.ilog2()) as usize;
    let step = (last >> (last.ilog2() - 2)) % STEPS_PER_DOUBLING;
    LINEAR_CLASSES + doublings * STEPS_PER_DOUBLING + step
}

#[inline]
pub(super) fn size_of(class: usize) -> usize {
    match class.checked_sub(LINEAR_CLASSES) {
        None => (class + 1) * GRANULE,
        Some(above) => {
            let base = LINEAR_LIMIT << (above / STEPS_PER_DOUBLING);
            base + base / STEPS_PER_DOUBLING * (above % STEPS_PER_DOUBLING + 1)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_gets_the_smallest_class_that_holds_it() {
        for class in 0..class_of(isize::MAX as usize) {
            let size = size_of(class);
            assert_eq!((class_of(size), class_of(size + 1)), (class, class + 1));
            assert_eq!(size % GRANULE, 0);
        }
    }
}
