use std::fmt;

use super::{Keeper, Scalar, Tensor, TensorRef};

/// Tensors with more elements show only the ends of each axis.
const IN_FULL: usize = 64;
const EDGE: usize = 3;
/// Printing stops here, however many axes there are.
const MOST_ELEMENTS: usize = 256;

/// Writes the elements as nested lists, the way NumPy does.
struct Printer<'a, 'f> {
    out: &'a mut fmt::Formatter<'f>,
    abridged: bool,
    budget: usize,
}

impl Printer<'_, '_> {
    fn axis(&mut self, tensor: &Tensor, axis: usize) -> fmt::Result {
        let Some(&extent) = tensor.shape().get(axis) else {
            self.budget = self.budget.saturating_sub(1);
            return match tensor.as_ref().decode() {
                Ok((_, scalars)) => {
                    scalars.iter().try_for_each(|scalar| write!(self.out, "{scalar}"))
                }
                Err(_) => self.out.write_str("?"),
            };
        };
        self.out.write_str("[")?;
        let mut index = 0;
        while index < extent {
            self.out.write_str(if index == 0 { "" } else { ", " })?;
            if self.budget == 0 || self.abridged && index == EDGE && extent > 2 * EDGE {
                self.out.write_str("...")?;
                index = if self.budget == 0 { extent } else { extent - EDGE };
            } else {
                self.axis(&tensor.slice(axis, index..=index).map_err(|_| fmt::Error)?, axis + 1)?;
                index += 1;
            }
        }
        self.out.write_str("]")
    }
}

/// Prints the elements alone, copying them from the device if need be.
impl fmt::Display for TensorRef<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return out.write_str("[]");
        } else if Scalar::decoder(self.dtype()).is_none() {
            return write!(out, "<{} bytes>", self.byte_len());
        }
        // SAFETY: the wrapper and its views are gone before this borrow ends.
        let tensor =
            self.owner().cloned().unwrap_or_else(|| unsafe { self.wrap(Keeper::Nobody, true) });
        Printer { out, abridged: self.len() > IN_FULL, budget: MOST_ELEMENTS }.axis(&tensor, 0)
    }
}

/// Prints type, shape and device, and the elements of a host tensor.
impl fmt::Debug for TensorRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}{:?} on {}", self.dtype(), self.shape(), self.device())?;
        if self.device().is_host() {
            write!(f, ": {self}")?;
        }
        f.write_str(")")
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.as_ref(), f)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.as_ref(), f)
    }
}
