//! A call's results, and how one input or output is picked.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::handle::Entry;
use crate::base::{Context, Result, ensure};
use crate::module::{Port, Signature};
use crate::object::{Value, ValueKind};
use crate::tensor::Tensor;

/// Picks an input or an output. Outputs that the library does not name are called `0`, `1` and so on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Key<'a> {
    /// The name in the [`Signature`].
    Name(&'a str),
    /// The position there, from zero.
    Position(usize),
}

/// A string or a `usize`, as a [`Key`].
pub trait AsKey {
    /// The key that it stands for.
    fn as_key(&self) -> Key<'_>;
}

impl AsKey for Key<'_> {
    fn as_key(&self) -> Key<'_> {
        *self
    }
}

impl AsKey for usize {
    fn as_key(&self) -> Key<'_> {
        Key::Position(*self)
    }
}

impl AsKey for &str {
    fn as_key(&self) -> Key<'_> {
        Key::Name(self)
    }
}

impl AsKey for String {
    fn as_key(&self) -> Key<'_> {
        Key::Name(self)
    }
}

impl Key<'_> {
    /// The search starts at `usual`, so keys that come in order each take one comparison.
    #[inline]
    pub(super) fn among(self, ports: &[Port], usual: usize) -> Option<usize> {
        match self {
            Self::Position(at) => Some(at),
            Self::Name(name) if ports.is_empty() => name.parse().ok(),
            Self::Name(name) => (usual..ports.len())
                .chain(0..usual.min(ports.len()))
                .find(|at| ports[*at].name == name),
        }
    }
}

impl Signature {
    /// The inputs in the order in which the function takes them.
    ///
    /// # Errors
    /// If one is unknown, repeated or left out.
    #[inline]
    pub fn in_order<'a, K: AsKey, A>(
        &self,
        inputs: &'a [(K, A)],
    ) -> Result<impl Iterator<Item = &'a A> + use<'a, K, A>> {
        let ports = &self.inputs;
        let mut places: SmallVec<[_; 8]> = smallvec![None; ports.len()];
        for (usual, (key, input)) in inputs.iter().enumerate() {
            if let Some(place) = key.as_key().among(ports, usual).and_then(|at| places.get_mut(at))
            {
                *place = Some(input);
            }
        }
        ensure!(
            inputs.len() == ports.len() && places.iter().all(Option::is_some),
            INPUT,
            "expected the inputs {:?}, got {:?}",
            Vec::from_iter(ports.iter().map(|port| &port.name)),
            Vec::from_iter(inputs.iter().map(|(key, _)| key.as_key()))
        );
        Ok(places.into_iter().flatten())
    }
}

impl fmt::Debug for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "{name:?}"),
            Self::Position(at) => write!(f, "{at}"),
        }
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The tensors that a [`ModelFunction`](crate::ModelFunction) gave: `outputs["scores"]` or `outputs[0]`.
#[derive(Clone)]
pub struct Outputs {
    pub(super) tensors: SmallVec<[Tensor; 4]>,
    signature: Arc<Signature>,
}

impl Outputs {
    #[inline]
    pub(super) fn new(entry: &Entry, result: Value) -> Result<Self> {
        let mut tensors = SmallVec::new();
        match Tensor::take(result) {
            Ok(only) => tensors.push(only),
            Err(result) => {
                let items = match result.kind() {
                    ValueKind::Tuple => result.get::<&[Value]>()?,
                    ValueKind::None => &[],
                    _ => std::slice::from_ref(&result),
                };
                for (at, item) in items.iter().enumerate() {
                    tensors.push(item.get().context(|| format!("{}: output {at}", entry.name))?);
                }
            }
        }
        Ok(Self { tensors, signature: entry.signature.clone() })
    }

    /// The output of this name or position, if there is one.
    pub fn get(&self, key: impl AsKey) -> Option<&Tensor> {
        self.position(key.as_key()).map(|at| &self.tensors[at])
    }

    pub(super) fn position(&self, key: Key<'_>) -> Option<usize> {
        key.among(&self.signature.outputs, 0).filter(|at| *at < self.len())
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether the function gave nothing.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// All of them, in order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }
}

/// Puts one of `results` in the caller's tensor, which then stands for it.
pub(super) fn deliver(results: &mut [Tensor], at: usize, place: &Tensor) -> Result<()> {
    if !results[at].as_ref().is_same_view(place.as_ref()) {
        // A function may pass an input through as another result, and `place` may be that input.
        for (other, result) in results.iter_mut().enumerate() {
            if other != at && result.as_ref().overlaps(place.as_ref())? {
                *result = result.copy_to(result.device())?;
            }
        }
        place.copy_from(&results[at])?;
    }
    results[at] = place.clone();
    Ok(())
}

/// Panics if there is no such output.
impl<K: AsKey> Index<K> for Outputs {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, key: K) -> &Tensor {
        let key = key.as_key();
        self.get(key).unwrap_or_else(|| panic!("no output is {key} in {self:?}"))
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = (0..).map(|at| self.signature.output_name(at));
        f.debug_map().entries(names.zip(&self.tensors)).finish()
    }
}
