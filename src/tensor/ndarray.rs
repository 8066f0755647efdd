//! Exchange with the `ndarray` crate, without a copy.

use ndarray::{Array, ArrayViewD, ArrayViewMutD, Dimension};

use super::Tensor;
use crate::base::{Device, Element, Result, error};

impl Tensor {
    /// A view of an array's elements, in any layout, that keeps the array alive.
    ///
    /// # Errors
    /// If the array has more axes than a tensor can.
    pub fn from_ndarray<T: Element, D: Dimension + 'static>(
        mut array: Array<T, D>,
    ) -> Result<Self> {
        let (shape, strides) = (array.shape().to_vec(), array.strides().to_vec());
        let first = array.as_mut_ptr();
        let (elements, _) = array.into_raw_vec_and_offset();
        // SAFETY: the strides are those of an owned array, whose elements stay where they are when
        // its vector moves. The tensor takes the vector, so nothing else refers to them.
        unsafe {
            Self::from_raw_parts(
                first.cast(),
                0,
                &shape,
                Some(&strides),
                T::DTYPE,
                Device::CPU,
                elements,
            )
        }
    }

    /// Lends the elements to `inspect` as an array.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    pub fn with_ndarray<T: Element, R>(
        &self,
        inspect: impl FnOnce(ArrayViewD<'_, T>) -> R,
    ) -> Result<R> {
        let elements = self.read::<T>()?;
        Ok(inspect(ArrayViewD::from_shape(self.shape(), &elements).map_err(refused)?))
    }

    /// Lends the elements to `change` as a mutable array.
    ///
    /// # Errors
    /// As for [`write`](Self::write).
    pub fn with_ndarray_mut<T: Element, R>(
        &self,
        change: impl FnOnce(ArrayViewMutD<'_, T>) -> R,
    ) -> Result<R> {
        let mut elements = self.write::<T>()?;
        Ok(change(ArrayViewMutD::from_shape(self.shape(), &mut elements).map_err(refused)?))
    }
}

fn refused(cause: ndarray::ShapeError) -> crate::Error {
    error!(VALUE, "viewing a tensor as an array: {cause}")
}
