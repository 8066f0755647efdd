use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::Path;

use super::{params, safetensors, source};
use crate::base::warn_user;
use crate::base::{Context, Device, Result, fail, file};
use crate::device::pool::Purpose;
use crate::object::Value;
use crate::tensor::Tensor;

/// Tensors by name, kept in natural order: `p_2` comes before `p_10`.
///
/// ```
/// # use packrt::{Device, Model, Module, Tensor, Value, Weights};
/// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
/// # let module = unsafe { Module::load("tests/fixtures/modern/mlp_params.so")? };
/// # let model = Model::new(&module, Device::CPU)?;
/// # let input = Tensor::zeros::<f32>([1, 16], Device::CPU)?;
/// let weights = Weights::load("tests/fixtures/modern/mlp_params.params")?;
/// let scores: Value = model.with_weights(&weights)?.call("main", (&input,))?;
/// # }
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Weights {
    named: Vec<(String, Tensor)>,
    metadata: BTreeMap<String, String>,
}

impl Weights {
    /// Reads a `.params`, safetensors or `.npz` file, or a set of shards, onto the CPU.
    ///
    /// The content decides the format. For TVM's tensor cache or sharded safetensors, give the JSON
    /// index. A folder, such as a Hugging Face model's, stands for the weights in it.
    ///
    /// # Errors
    /// If a file is missing, damaged, in another format or written to meanwhile, or memory runs out.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let _span = tracing::info_span!("load_weights", path = %path.display()).entered();
        let load = || {
            let source::Contents { named, metadata, .. } = source::read(path)?;

            Self::unique(named).map(|weights| Self { metadata, ..weights })
        };
        load().context(|| format!("loading weights from {}", path.display()))
    }

    /// Writes the format that `path` ends in: `.params` or `.safetensors`.
    ///
    /// An existing file is only replaced once the new one is complete. Only safetensors holds the
    /// [`metadata`](Self::metadata).
    ///
    /// ```
    /// # use packrt::{Tensor, Weights};
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.safetensors");
    /// let bias = Tensor::from_slice(&[0.5f32, 1.5], [2])?;
    /// Weights::from_iter([("bias", bias)]).save(&path)?;
    /// let loaded = Weights::load(&path)?;
    /// assert_eq!(loaded.get("bias").unwrap().to_vec::<f32>()?, [0.5, 1.5]);
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the file cannot be written, has another ending, or its format has no such data type.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        let write = |out: &mut dyn std::io::Write| match ending == "params" {
            true => params::write(&self.named, out),
            false => safetensors::write(&self.named, &self.metadata, out),
        };
        if ending != "params" && ending != "safetensors" {
            fail!(
                VALUE,
                "saving weights: expected a name that ends in .params or .safetensors, got {path:?}"
            );
        }
        file::replace(path, write).context(|| format!("saving weights to {}", path.display()))
    }

    pub(crate) fn unique(mut named: Vec<(String, Tensor)>) -> Result<Self> {
        named.sort_by(|a, b| natural_order(&a.0, &b.0));
        if let Some(pair) = named.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            fail!(VALUE, "the name `{}` appears twice", pair[0].0);
        }
        Ok(Self { named, ..Self::default() })
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.position(name).ok().map(|position| &self.named[position].1)
    }

    /// Adds a tensor, and returns any that had the name before.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        let name = name.into();
        match self.position(&name) {
            Ok(position) => Some(std::mem::replace(&mut self.named[position].1, tensor)),
            Err(position) => {
                self.named.insert(position, (name, tensor));
                None
            }
        }
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.named.binary_search_by(|(other, _)| natural_order(other, name))
    }

    /// Names and tensors, in natural order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.named.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.named.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.named.is_empty()
    }

    /// The text that a safetensors file keeps beside its tensors.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Changes the [`metadata`](Self::metadata).
    pub fn metadata_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.metadata
    }

    /// The same weights on `device`, ready for kernels.
    ///
    /// Whole tensors that packrt allocated there are shared. Imported memory and views are always
    /// copied, so that whether a later edit is seen never depends on an address.
    ///
    /// # Errors
    /// If the device is absent, or its memory runs out.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        let mut moved = self.clone();
        for (_, tensor) in &mut moved.named {
            *tensor = tensor.as_weight_on(device)?;
        }
        Ok(moved)
    }

    /// Whether the names differ only in a number, as in `p_0`, `p_1`.
    pub(crate) fn is_numbered(&self) -> bool {
        fn stem((name, _): &(String, Tensor)) -> &str {
            name.trim_end_matches(|letter: char| letter.is_ascii_digit())
        }
        let is_numbered =
            |entry| stem(entry).len() < entry.0.len() && stem(entry) == stem(&self.named[0]);
        self.named.iter().all(is_numbered)
    }

    /// Why the order of the names may not be a model's, unless they are numbered.
    #[doc(hidden)]
    pub fn order_warning(&self) -> Option<String> {
        (self.len() > 1 && !self.is_numbered()).then(|| {
            let first: Vec<_> = self.iter().take(3).map(|(name, _)| name).collect();
            let more = if self.len() > first.len() { ", ..." } else { "" };
            format!(
                "the weights' order ({}{more}) is only a guess from their names; give it by passing a \
                 tuple of them in the model's order, or to the command as params:NAME,NAME,...",
                first.join(", ")
            )
        })
    }

    /// The tensors as one array, in natural order. That is a model's order only if they are numbered,
    /// so this warns otherwise; prefer [`Model::with_weights`](crate::Model::with_weights).
    pub fn to_tuple(&self) -> Value {
        self.order_warning().into_iter().for_each(warn_user);
        Value::array(self.named.iter().map(|(_, tensor)| Ok(tensor.clone().into())))
            .unwrap_or_default()
    }
}

impl Tensor {
    /// Shares or copies the tensor, as [`Weights::to_device`] says.
    pub(crate) fn as_weight_on(&self, device: Device) -> Result<Self> {
        let is_imported = self.storage().data().is_null();
        match self.device() == device && !is_imported && self.as_ref().is_kernel_ready() {
            true => Ok(self.clone()),
            false => self.as_ref().duplicate(device, Purpose::Lasting),
        }
    }
}

/// Of tensors with the same name, the last one stays.
impl<Name: Into<String>> FromIterator<(Name, Tensor)> for Weights {
    fn from_iter<I: IntoIterator<Item = (Name, Tensor)>>(named: I) -> Self {
        let mut named: Vec<_> =
            named.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
        named.reverse();
        named.sort_by(|a, b| natural_order(&a.0, &b.0));
        named.dedup_by(|a, b| a.0 == b.0);
        Self { named, ..Self::default() }
    }
}

/// Compares runs of digits by value. Names that differ only in leading zeros still differ.
fn natural_order(a: &str, b: &str) -> Ordering {
    fn pieces(name: &str) -> impl Iterator<Item = (u8, usize, &[u8])> {
        name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|piece| {
            if !piece[0].is_ascii_digit() {
                return (piece[0], 0, piece);
            }
            let digits = &piece[piece.iter().take_while(|digit| **digit == b'0').count()..];
            (b'0', digits.len(), digits)
        })
    }
    pieces(a).cmp(pieces(b)).then_with(|| a.cmp(b))
}
