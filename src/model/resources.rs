//! The threads and the memory that a model's calls may use, and what they have used.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::Result;
use crate::base::meter::Account;
use crate::object::Value;
use crate::parallel::{Crew, OwnCrew};
use crate::tensor::Tensor;

/// What a [`Model`](crate::Model) holds and has done. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelStats {
    /// How many calls have ended.
    pub calls: u64,
    /// How many of them failed, or were stopped.
    pub failures: u64,
    /// Its constants and bound weights, which its limit does not count.
    pub weights: usize,
    /// For each call that is running, the most that it has held at once.
    pub in_use: usize,
    /// The highest `in_use` so far.
    pub peak: usize,
    /// The most that `in_use` may be.
    pub memory_limit: Option<usize>,
    /// How many threads a call uses at most.
    pub threads: usize,
}

#[derive(Default)]
pub(super) struct Resources {
    pub(super) own_crew: Option<Arc<OwnCrew>>,
    pub(super) account: Account,
    calls: AtomicU64,
    failures: AtomicU64,
}

impl Resources {
    /// The same allowances, with nothing counted yet.
    pub(super) fn afresh(&self) -> Self {
        let account = Account { limit: self.account.limit, ..Account::default() };
        Self { own_crew: self.own_crew.clone(), account, ..Self::default() }
    }

    pub(super) fn crew(&self) -> &'static Crew {
        self.own_crew.as_ref().map_or(Crew::of_process(), |own| own.0)
    }

    /// Makes one call within the allowances.
    #[inline]
    pub(super) fn account_for<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = self.account.charge_for(|| match &self.own_crew {
            Some(own) => own.0.serving(call),
            None => call(),
        });
        self.calls.fetch_add(1, Relaxed);
        outcome.inspect_err(|_| _ = self.failures.fetch_add(1, Relaxed))
    }

    pub(super) fn stats(&self, weights: usize) -> ModelStats {
        ModelStats {
            calls: self.calls.load(Relaxed),
            failures: self.failures.load(Relaxed),
            weights,
            in_use: self.account.in_use.load(Relaxed),
            peak: self.account.peak.load(Relaxed),
            memory_limit: self.account.limit,
            threads: self.crew().count(),
        }
    }
}

/// The bytes of the tensors in some values, and in their tuples.
pub(super) fn bytes_in<'a>(values: impl IntoIterator<Item = &'a Value>) -> usize {
    let bytes = |value: &Value| match value.get::<&[Value]>() {
        Ok(items) => {
            items.iter().flat_map(|item| item.get::<Tensor>()).map(|it| it.byte_len()).sum()
        }
        Err(_) => value.get::<Tensor>().map_or(0, |tensor| tensor.byte_len()),
    };
    values.into_iter().map(bytes).sum()
}
