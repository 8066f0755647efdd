//! An entry and its stored form, which `docs/devices.md` specifies.

use std::fmt;

use sha2::{Digest, Sha256};

use super::{Id, Key};
use crate::base::{Context, Reader, Result, ensure, error};
use crate::device::KernelSignature;

const MAGIC: u64 = u64::from_le_bytes(*b"PACKRTPC");
const VERSION: u32 = 1;
const CHECKSUM_BYTES: usize = 32;

/// One compiled program.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Where it is stored.
    pub key: Key,
    /// The name of the device that it was compiled for.
    pub device: String,
    /// The format of the program that it was compiled from.
    pub format: String,
    /// The kernels in it.
    pub kernels: Vec<KernelSignature>,
    /// From [`ProgramApi::binary`](crate::device::ProgramApi::binary).
    pub binary: Vec<u8>,
}

impl Entry {
    /// The stored form.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut writer =
            Writer([&MAGIC.to_le_bytes()[..], &VERSION.to_le_bytes(), &self.key.id.0].concat());
        writer.number(self.key.index);
        writer.bytes(&self.device);
        writer.bytes(&self.format);
        writer.list(&self.kernels, Writer::signature);
        writer.bytes(&self.binary);
        let checksum = Sha256::digest(&writer.0);
        writer.0.extend_from_slice(&checksum);
        writer.0
    }

    /// Reads the stored form.
    ///
    /// # Errors
    /// If the bytes are damaged, or are of another version of the format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let decode = || {
            let (body, checksum) = bytes
                .split_last_chunk::<CHECKSUM_BYTES>()
                .ok_or_else(|| error!(VALUE, "it is truncated to {} bytes", bytes.len()))?;
            // Every length is checked as it is read, so the fields need not wait for the checksum.
            let entry = Reader::decode(body, Self::read)?;
            ensure!(Sha256::digest(body)[..] == checksum[..], VALUE, "its checksum does not match");
            Ok(entry)
        };
        decode().context(|| "reading a cached program")
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.magic(MAGIC, "a cached program")?;
        let version = reader.u32()?;
        ensure!(version == VERSION, UNSUPPORTED, "expected version {VERSION}, got {version}");
        let mut id = Id([0; 32]);
        reader.fill(&mut id.0)?;
        let signature = |reader: &mut Reader<'_>| {
            Ok(KernelSignature {
                name: reader.name()?,
                parameters: reader.list(4, Reader::dtype)?,
                launch_tags: reader.names()?,
                uniform_scalars: reader.u64()? != 0,
            })
        };
        let entry = Self {
            key: Key::new(id, reader.u64()? as usize),
            device: reader.name()?,
            format: reader.name()?,
            kernels: reader.list(32, signature)?,
            binary: reader.bytes()?,
        };
        let surplus = reader.remaining();
        ensure!(surplus == 0, VALUE, "expected the checksum, got {surplus} more bytes");
        Ok(entry)
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry({}, {} bytes for {})", self.key, self.binary.len(), self.device)
    }
}

/// Writes what [`Reader`] reads.
#[derive(Default)]
pub(super) struct Writer(pub(super) Vec<u8>);

impl Writer {
    fn number(&mut self, number: usize) {
        self.0.extend((number as u64).to_le_bytes());
    }

    pub(super) fn bytes(&mut self, bytes: &impl AsRef<[u8]>) {
        self.number(bytes.as_ref().len());
        self.0.extend_from_slice(bytes.as_ref());
    }

    pub(super) fn list<T>(&mut self, items: &[T], write: impl Fn(&mut Self, &T)) {
        self.number(items.len());
        items.iter().for_each(|item| write(self, item));
    }

    pub(super) fn signature(&mut self, kernel: &KernelSignature) {
        self.bytes(&kernel.name);
        self.list(&kernel.parameters, |writer, dtype| {
            writer.0.extend([dtype.code(), dtype.bits()]);
            writer.0.extend(dtype.lanes().to_le_bytes());
        });
        self.list(&kernel.launch_tags, Self::bytes);
        self.number(kernel.uniform_scalars.into());
    }
}
