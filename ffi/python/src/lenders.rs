//! The libraries that lend GPU arrays to a call, and the order of its work among theirs.

use packrt::{Device, Stream, Tensor};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::error::OrRaise;
use crate::stream;

#[derive(Default)]
pub struct Lenders {
    /// Whether the call moves to its first lender's stream, unless the user has chosen one.
    may_follow: bool,
    followed: Option<Followed>,
    /// The other lenders' streams, or `None` where one did not say.
    others: Vec<(Device, Option<usize>)>,
    borrowed: SmallVec<[Tensor; 4]>,
    /// Whether the call also has memory whose work is on our own stream.
    pub has_ours: bool,
}

struct Followed {
    number: usize,
    theirs: Stream,
    ours: Stream,
}

impl Drop for Followed {
    fn drop(&mut self) {
        // It was current before, so it can be again.
        let _ = self.ours.make_current();
    }
}

impl Lenders {
    /// For a call that runs on the lender's stream, as in tvm-ffi.
    #[inline]
    pub fn following() -> Self {
        Self { may_follow: true, ..Self::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.borrowed.is_empty()
    }

    /// Notes an array that its library has already made ready for our current stream.
    pub fn add(&mut self, tensor: &Tensor, stream: Option<usize>) {
        self.may_follow = false;
        self.borrowed.push(tensor.clone());
        if !self.others.contains(&(tensor.device(), stream)) {
            self.others.push((tensor.device(), stream));
        }
    }

    /// Orders the call after the stream that `tensor`'s library is working on, if that can be done.
    pub fn borrow(&mut self, py: Python<'_>, tensor: &Tensor, number: usize) -> PyResult<bool> {
        let device = tensor.device();
        if self.may_follow && stream::default_number(device).is_some() {
            self.may_follow = false;
            self.followed = follow(device, number).or_raise(py)?;
        }
        if self
            .followed
            .as_ref()
            .is_some_and(|it| (it.theirs.device(), it.number) == (device, number))
        {
            self.borrowed.push(tensor.clone());
            return Ok(true);
        }
        if !self.others.contains(&(device, Some(number))) {
            let Some(theirs) = stream::find(py, device, number) else { return Ok(false) };
            py.detach(move || stream::order(&theirs, &Stream::current(device)?)).or_raise(py)?;
        }
        self.add(tensor, Some(number));
        Ok(true)
    }

    /// To be called when all the arguments are known.
    pub fn start(&self) -> packrt::Result<()> {
        let followed = self.followed.as_ref().filter(|_| self.has_ours);
        followed.map_or(Ok(()), |Followed { ours, theirs, .. }| stream::order(ours, theirs))
    }

    /// Makes sure that whatever the lenders do next sees the call's results, and so does our stream.
    ///
    /// The arrays that nothing else holds go back at once.
    pub fn hand_back(self, py: Python<'_>) -> PyResult<()> {
        self.others
            .iter()
            .try_for_each(|&(device, stream)| stream::hand_over(py, device, stream))?;
        if let Some(Followed { ours, theirs, .. }) =
            self.followed.as_ref().filter(|_| self.has_ours)
        {
            stream::order(theirs, ours).or_raise(py)?;
        }
        // SAFETY: only this call used them, and each lender's stream now comes after its work.
        self.borrowed.into_iter().for_each(|tensor| unsafe { tensor.drop_in_stream_order() });
        Ok(())
    }
}

/// Makes the lender's stream current, unless another than the default one already is.
fn follow(device: Device, number: usize) -> packrt::Result<Option<Followed>> {
    if !Stream::current(device)?.native_handle().is_null() {
        return Ok(None);
    }
    // SAFETY: the library has just named it as the stream that it is working on, and it is only
    // used until the call returns.
    let theirs = unsafe { stream::adopt(device, number) }?;
    Ok(Some(Followed { number, ours: theirs.make_current()?, theirs }))
}
