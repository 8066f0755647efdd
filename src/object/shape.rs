use std::ops::Deref;
use std::{ptr, slice};

use smallvec::SmallVec;

use super::convert::sealed;
use super::{Body, Ref, Value, ValueRef, type_index as ty};
use crate::base::Result;

/// A list of extents passed as a value, such as the `R.Shape` argument of a Relax function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape(Vec<usize>);

impl Shape {
    /// A shape with these extents.
    pub fn new(extents: impl AsRef<[usize]>) -> Self {
        Self(extents.as_ref().to_vec())
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl AsRef<[usize]> for Shape {
    fn as_ref(&self) -> &[usize] {
        &self.0
    }
}

#[repr(C)]
struct Cell {
    extents: *const i64,
    rank: usize,
}

#[repr(C)]
struct ShapeBody {
    cell: Cell,
    extents: SmallVec<[i64; 8]>,
}

// SAFETY: the cell points into `extents`, which never changes.
unsafe impl Send for ShapeBody {}
// SAFETY: neither the cell nor the extents are written once `Value::shape` has returned.
unsafe impl Sync for ShapeBody {}

// SAFETY: the cell has tvm-ffi's layout for shapes.
unsafe impl Body for ShapeBody {
    const TYPE_INDEX: i32 = ty::SHAPE;
}

impl Value {
    /// A shape that may hold negative numbers, as TVM uses for lists of indices.
    pub fn signed_shape(numbers: &[i64]) -> Self {
        Self::shape(numbers)
    }

    /// A shape object. Models also use these as lists of signed integers.
    #[inline(always)]
    pub(crate) fn shape(extents: &[i64]) -> Self {
        let cell = Cell { extents: ptr::null(), rank: extents.len() };
        let shape = Ref::pinned(ShapeBody { cell, extents: SmallVec::new() }, |shape| {
            shape.extents = match *extents {
                // The usual ranks, without a call to `memcpy`.
                [a] => SmallVec::from_buf_and_len([a, 0, 0, 0, 0, 0, 0, 0], 1),
                [a, b] => SmallVec::from_buf_and_len([a, b, 0, 0, 0, 0, 0, 0], 2),
                _ => SmallVec::from_slice(extents),
            };
            shape.cell.extents = shape.extents.as_ptr();
        });
        Self::from_object(shape.into_object())
    }
}

impl ValueRef<'_> {
    /// The numbers of a shape, which may be negative, or of a tuple of integers.
    ///
    /// # Errors
    /// If it is neither.
    pub fn signed_shape(&self) -> Result<Vec<i64>> {
        match self.extents() {
            Some(numbers) => Ok(numbers.to_vec()),
            None if self.items().is_some() => self.get(),
            None => Err(self.mismatch("a shape")),
        }
    }

    #[inline]
    pub(crate) fn extents(&self) -> Option<&[i64]> {
        // SAFETY: a shape starts with this cell, and holds `rank` extents.
        unsafe {
            let cell = self.cell::<Cell>(ty::SHAPE)?;
            Some(if cell.rank > 0 { slice::from_raw_parts(cell.extents, cell.rank) } else { &[] })
        }
    }
}

/// A shape object's extents as they are, which may be negative.
#[derive(Clone, Copy)]
pub(crate) struct Extents<'a>(pub(crate) &'a [i64]);

impl<'a> sealed::FromValue<'a> for Extents<'a> {
    #[inline]
    fn from_value(value: &'a ValueRef<'_>) -> Result<Self> {
        value.extents().map(Self).ok_or_else(|| value.mismatch("a shape"))
    }
}

impl sealed::Parameter for Extents<'_> {
    type Borrowed<'a> = Extents<'a>;
}
