use std::cmp::Ordering;
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use super::{params, safetensors, tensor_cache};
use crate::base::{Context, Device, Reader, Result, fail, file};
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
/// let weights = Weights::load("tests/fixtures/modern/mlp_params.params")?.to_tuple();
/// let scores: Value = model.call("main", (&input, &weights))?;
/// # }
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Weights(Vec<(String, Tensor)>);

impl Weights {
    /// Reads a `.params` file, a safetensors file, or TVM's tensor cache, onto the CPU.
    ///
    /// The content decides the format. For a cache, give its folder or its `tensor-cache.json`.
    ///
    /// # Errors
    /// If the file is missing, damaged or in another format, or memory runs out.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let _span = tracing::info_span!("load_weights", path = %path.display()).entered();
        read_any(path)
            .and_then(Self::unique)
            .context(|| format!("loading weights from {}", path.display()))
    }

    /// Writes the format that `path` ends in: `.params` or `.safetensors`.
    ///
    /// An existing file is only replaced once the new one is complete.
    ///
    /// # Errors
    /// If the file cannot be written, has another ending, or its format has no such data type.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        let write = match ending.to_str() {
            Some("params") => params::write,
            Some("safetensors") => safetensors::write,
            _ => fail!(
                VALUE,
                "saving weights: expected a name that ends in .params or .safetensors, got {path:?}"
            ),
        };
        file::replace(path, |out| write(&self.0, out))
            .context(|| format!("saving weights to {}", path.display()))
    }

    pub(crate) fn unique(mut named: Vec<(String, Tensor)>) -> Result<Self> {
        named.sort_by(|a, b| natural_order(&a.0, &b.0));
        if let Some(pair) = named.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            fail!(VALUE, "the name `{}` appears twice", pair[0].0);
        }
        Ok(Self(named))
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.position(name).ok().map(|position| &self.0[position].1)
    }

    /// Adds a tensor, and returns any that had the name before.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        let name = name.into();
        match self.position(&name) {
            Ok(position) => Some(std::mem::replace(&mut self.0[position].1, tensor)),
            Err(position) => {
                self.0.insert(position, (name, tensor));
                None
            }
        }
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(other, _)| natural_order(other, name))
    }

    /// Names and tensors, in natural order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The same weights on `device`. Tensors that are already there are shared.
    ///
    /// # Errors
    /// If the device is absent, or its memory runs out.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        let moved =
            self.0.iter().map(|(name, tensor)| Ok((name.clone(), tensor.as_weight_on(device)?)));
        moved.collect::<Result<_>>().map(Self)
    }

    /// The tensors as one array, in natural order: the tuple that Relax models take them in.
    pub fn to_tuple(&self) -> Value {
        Value::array(self.0.iter().map(|(_, tensor)| Ok(tensor.clone().into()))).unwrap_or_default()
    }
}

impl Tensor {
    /// This tensor if kernels on `device` can use it as it is, or else a copy that they can.
    pub(crate) fn as_weight_on(&self, device: Device) -> Result<Self> {
        match self.device() == device && self.as_ref().is_kernel_ready() {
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
        Self(named)
    }
}

fn read_any(path: &Path) -> Result<Vec<(String, Tensor)>> {
    if path.is_dir() || path.extension().is_some_and(|ending| ending == "json") {
        return tensor_cache::read(path);
    }
    let (mut file, len) = file::open(path)?;
    let mut start = Vec::new();
    file.by_ref().take(9).read_to_end(&mut start)?;
    file.rewind()?;
    let mut file = BufReader::new(file);
    let reader = &mut Reader::new(&mut file, len);
    // Safetensors has a length and then JSON; `.params` has zero in that place.
    if start.get(8) == Some(&b'{') { safetensors::read(reader) } else { params::read(reader) }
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
