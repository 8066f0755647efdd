use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::path::Path;

use super::place::Place;
use super::{params, safetensors, source};
use crate::base::{Context, Device, Result, error, fail, file};
use crate::device::pool::Purpose;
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
        Self::read(Place::Disk, path).context(|| format!("loading weights from {}", path.display()))
    }

    /// Like [`load`](Self::load), from the content of one file.
    ///
    /// # Errors
    /// If it is damaged, or of no known format.
    pub fn from_bytes(file: &[u8]) -> Result<Self> {
        Self::read(Place::Memory(&[("bytes", file)]), Path::new("bytes"))
            .context(|| "loading weights from memory")
    }

    /// Like [`load`](Self::load), from the names and the contents of a folder's files.
    ///
    /// # Errors
    /// If one is missing or damaged.
    pub fn from_files(files: &[(&str, &[u8])]) -> Result<Self> {
        Self::read(Place::Memory(files), Path::new("")).context(|| "loading weights from memory")
    }

    fn read(place: Place<'_>, path: &Path) -> Result<Self> {
        let source::Contents { named, metadata, .. } = source::read(place, path)?;
        Self::unique(named).map(|weights| Self { metadata, ..weights })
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
        self.map(|tensor| tensor.as_weight_on(device))
    }

    /// The same weights on `device`, in memory that nothing can change: what a model binds.
    ///
    /// A tensor that is there already is shared if it came from a file or from
    /// [`to_device`](Self::to_device), or if nothing but this set has it. It is
    /// [read-only](Tensor::is_read_only) from then on. Any other is copied.
    ///
    /// # Errors
    /// If the device is absent, or its memory runs out.
    pub fn frozen_on(&self, device: Device) -> Result<Self> {
        self.map(|tensor| tensor.frozen_on(device))
    }

    fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let named = self.named.iter().map(|(name, tensor)| Ok((name.clone(), change(tensor)?)));
        Ok(Self { named: named.collect::<Result<_>>()?, metadata: self.metadata.clone() })
    }

    /// The tensors called `names`, numbered in that order, for a model that records no order itself.
    ///
    /// ```
    /// # use packrt::{Device, Model, Module, Tensor, Weights};
    /// # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
    /// # let module = unsafe { Module::load("tests/fixtures/modern/weights_as_tuple.so")? };
    /// # let pair = Tensor::from_slice(&[1.0f32; 2], [2])?;
    /// let order = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"];
    /// # let weights = Weights::from_iter(order.map(|name| (name, pair.clone())));
    /// let model = Model::new(&module, Device::CPU)?.with_weights(&weights.in_order(order)?)?;
    /// # }
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no tensor of one of the names.
    pub fn in_order(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let find = |name: &str| {
            let known = || self.iter().map(|(name, _)| name).take(16).collect::<Vec<_>>();
            let missing = || error!(KEY, "in_order: expected one of {:?}, got `{name}`", known());
            self.get(name).cloned().ok_or_else(missing)
        };
        let tensors = names.into_iter().map(|name| find(name.as_ref()));
        Ok(Self {
            metadata: self.metadata.clone(),
            ..Self::numbered(tensors.collect::<Result<Vec<_>>>()?)
        })
    }

    /// Tensors that are in a model's order already. They are called `#0`, `#1` and so on.
    pub fn numbered(tensors: impl IntoIterator<Item = Tensor>) -> Self {
        (0..).map(|number: usize| format!("#{number}")).zip(tensors).collect()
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

    /// Checks that the order of the names is a model's.
    ///
    /// # Errors
    /// If there are several tensors, and they are not numbered. The message says how to give the order.
    pub fn expect_order(&self) -> Result<()> {
        if self.len() <= 1 || self.is_numbered() {
            return Ok(());
        }
        let first: Vec<_> = self.iter().take(3).map(|(name, _)| name).collect();
        fail!(
            VALUE,
            "the order of the weights ({}{}) would be a guess, as they are not numbered and the model \
             does not list them; give it with `weights.in_order(names)` in Rust, a list of the tensors \
             as `weights` in Python, or the command's argument `params:NAME,NAME,...`",
            first.join(", "),
            if self.len() > first.len() { ", ..." } else { "" }
        )
    }
}

impl Tensor {
    fn is_ready_on(&self, device: Device) -> bool {
        self.device() == device && !self.storage().is_imported() && self.as_ref().is_kernel_ready()
    }

    /// Shares or copies the tensor, as [`Weights::to_device`] says.
    pub(crate) fn as_weight_on(&self, device: Device) -> Result<Self> {
        match self.is_ready_on(device) {
            true => Ok(self.clone()),
            false => self.as_ref().duplicate(device, Purpose::Lasting),
        }
    }

    /// Shares or copies the tensor, as [`Weights::frozen_on`] says.
    fn frozen_on(&self, device: Device) -> Result<Self> {
        let is_spare = self.storage().is_weight || self.is_unshared() || self.is_read_only();
        if self.is_ready_on(device) && is_spare && self.make_read_only().is_ok() {
            return Ok(self.clone());
        }
        let copy = self.as_ref().duplicate(device, Purpose::Lasting)?;
        copy.make_read_only().map(|()| copy)
    }

    /// A model's own handle to the tensor as one of its weights.
    pub(crate) fn bound_on(&self, device: Device) -> Result<Self> {
        self.frozen_on(device).map(|frozen| frozen.vouched())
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
