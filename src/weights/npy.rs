//! NumPy's `.npy` files. [`Weights::load`](crate::Weights::load) reads `.npz` archives of them.
//!
//! ```
//! use packrt::{Tensor, npy};
//!
//! let mut file = Vec::new();
//! npy::write(&Tensor::from_slice(&[1i32, 2, 3, 4], [2, 2])?, &mut file)?;
//! let matrix = npy::read(&mut file.as_slice(), None)?;
//! assert_eq!(matrix.shape(), [2, 2]);
//! assert_eq!(matrix.to_vec::<i32>()?, [1, 2, 3, 4]);
//! # Ok::<(), packrt::Error>(())
//! ```

use std::io::{Read, Write};

use crate::base::mistaken::Mistaken;
use crate::base::{DataType, Device, Error, Result, ensure, error, fail, limits, pages};
use crate::device::pool::Purpose;
use crate::tensor::{Tensor, layout};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's letter for each family of types, and the start of ours' names.
const FAMILIES: [(char, &str); 5] =
    [('b', "bool"), ('i', "int"), ('u', "uint"), ('f', "float"), ('c', "complex")];
/// Data is written in pieces of about this size, so that no copy of the whole is made.
const PIECE: usize = 1 << 20;

struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
}

/// Reads an array in either order and byte order onto the CPU.
///
/// With `bits_as`, the elements' bits are taken as that type, which is how types that NumPy lacks
/// are stored. For a type narrower than a byte, the last axis holds packed bytes.
///
/// # Errors
/// If the data is damaged, does not hold numbers, or has elements of another size than `bits_as`.
pub fn read(source: &mut dyn Read, bits_as: Option<DataType>) -> Result<Tensor> {
    read_for(source, bits_as, u64::MAX, Purpose::General)
}

/// `source` has at most `most` bytes.
pub(super) fn read_for(
    source: &mut dyn Read,
    bits_as: Option<DataType>,
    most: u64,
    purpose: Purpose,
) -> Result<Tensor> {
    let Header { descr, fortran_order, mut shape } = read_header(source)?;
    let (stored, swapped_bytes) = stored_type(&descr, bits_as.is_some())?;
    if fortran_order {
        shape.reverse();
    }
    let needed = layout::byte_len(&shape, stored)?;
    let truncated = || {
        error!(
            VALUE,
            "a {stored} array of shape {shape:?} needs {needed} bytes, but the file ends early"
        )
    };
    if needed as u64 > most {
        return Err(truncated());
    }
    let mut tensor = Tensor::allocate(&shape, stored, Device::CPU, purpose)?;
    pages::fill_fresh(&mut tensor.write_bytes()?, |piece| {
        source.read_exact(piece).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => truncated(),
            _ => Error::from(cause),
        })?;
        if swapped_bytes > 1 {
            piece.chunks_mut(swapped_bytes).for_each(<[u8]>::reverse);
        }
        Ok(())
    })?;
    let surplus = source.take(1).read_to_end(&mut Vec::new())?;
    ensure!(
        surplus == 0,
        VALUE,
        "a {stored} array of shape {shape:?} needs {needed} bytes, but more follow"
    );
    if fortran_order {
        let axes: Vec<_> = (0..shape.len()).rev().collect();
        tensor = tensor.permute(axes)?.as_ref().duplicate(Device::CPU, purpose)?;
    }
    bits_as.map_or(Ok(tensor.clone()), |dtype| reinterpret(&tensor, dtype, &descr))
}

fn read_header(source: &mut dyn Read) -> Result<Header> {
    let mut take = |count: usize| {
        let mut bytes = Vec::new();
        source.take(count as u64).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() == count,
            VALUE,
            "expected a .npy file, got one that ends in its header"
        );
        Ok(bytes)
    };
    let start = take(8)?;
    let width = match start.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        _ => {
            let found = match Mistaken::recognise(&[start, take(64).unwrap_or_default()].concat()) {
                Some(pointer @ Mistaken::GitLfsPointer) => pointer.as_weights(),
                _ => "another start",
            };
            fail!(VALUE, "expected a .npy file of version 1 to 3, got {found}")
        }
    };
    let (len, limit) = (
        take(width)?.iter().rev().fold(0, |len, byte| len << 8 | usize::from(*byte)),
        limits::NAME_BYTES,
    );
    ensure!(len <= limit, VALUE, "expected a header of at most {limit} bytes, got {len}");
    Header::parse(&String::from_utf8_lossy(&take(len)?)).ok_or_else(|| {
        error!(VALUE, "expected a .npy file of numbers, got records or a damaged header")
    })
}

impl Header {
    /// From a Python dictionary of these three entries, in any order.
    fn parse(text: &str) -> Option<Self> {
        const QUOTES: [char; 2] = ['\'', '"'];
        let entry = |key| Some(text.split_once(key)?.1.split_once(':')?.1.trim_start());
        let (descr, _) = entry("descr")?.strip_prefix(QUOTES)?.split_once(QUOTES)?;
        let order = entry("fortran_order")?;
        let fortran_order = ["False", "True"].iter().position(|word| order.starts_with(word))? == 1;
        let (extents, _) = entry("shape")?.strip_prefix('(')?.split_once(')')?;
        // Python 2 wrote `3L` for 3.
        let extent = |text: &str| text.trim().trim_end_matches('L').parse().ok();
        let shape = extents.trim().split_terminator(',').map(extent).collect::<Option<_>>()?;
        Some(Self { descr: descr.into(), fortran_order, shape })
    }
}

/// The type that a description such as `>f4` names, and the length of the runs of bytes to reverse.
fn stored_type(descr: &str, may_be_raw: bool) -> Result<(DataType, usize)> {
    let parse = || {
        let (letter, size) = descr.trim_start_matches(['<', '>', '|', '=']).split_at_checked(1)?;
        let size = usize::from(size.parse::<u8>().ok()?);
        let family = match FAMILIES.iter().find(|(own, _)| letter.starts_with(*own)) {
            // `V` is how NumPy saves the types of ml_dtypes.
            None if letter == "V" && may_be_raw => "uint",
            Some((_, "float")) if size > 8 || size == 1 && !may_be_raw => return None,
            found => found?.1,
        };
        let run = if family == "complex" { size / 2 } else { size };
        let dtype =
            format!("{family}{}", size * 8).parse().ok().filter(|_| size.is_power_of_two())?;
        Some((dtype, if descr.starts_with('>') { run } else { 1 }))
    };
    parse().ok_or_else(|| {
        error!(VALUE, "expected an array of numbers, got the type {descr:.40}; for raw bits, name their type, as in FILE.npy:DTYPE")
    })
}

fn reinterpret(tensor: &Tensor, dtype: DataType, descr: &str) -> Result<Tensor> {
    let (mut shape, bits) = (tensor.shape().to_vec(), tensor.dtype().item_bits());
    if dtype.item_bits() != bits {
        // ml_dtypes gives a narrow element a whole byte, and those files have the type `V1`.
        let is_packed = descr.ends_with("u1") && bits.is_multiple_of(dtype.item_bits());
        let last = shape.last_mut().filter(|_| is_packed);
        *last.ok_or_else(|| {
            error!(VALUE, "cannot take elements of {} bytes as {dtype}", bits / 8)
        })? *= bits / dtype.item_bits();
    }
    tensor.view(shape, dtype, 0)
}

/// Writes a tensor from any device and layout.
///
/// A type that NumPy lacks is written as unsigned integers of its size, and a type narrower than a
/// byte as packed bytes, so that [`read`] gives it back with `bits_as`.
///
/// # Errors
/// If the elements fit no such form, or writing fails.
pub fn write(tensor: &Tensor, out: &mut dyn Write) -> Result<()> {
    let (dtype, mut shape) = (tensor.dtype(), tensor.shape().to_vec());
    let unfit = || error!(VALUE, "a .npy file cannot hold {dtype}{:?}", tensor.shape());
    let size = dtype.item_bits().div_ceil(8);
    if dtype.item_size().is_none() {
        let per_byte = Some(8 / dtype.item_bits()).filter(|count| count * dtype.item_bits() == 8);
        let (last, per_byte) = shape
            .last_mut()
            .zip(per_byte)
            .filter(|(last, count)| last.is_multiple_of(*count))
            .ok_or_else(unfit)?;
        *last /= per_byte;
    }
    let is_same = |(_, family): &&(char, &str)| {
        format!("{family}{}", size * 8).parse::<DataType>().ok() == Some(dtype)
    };
    let letter = FAMILIES.iter().find(is_same).map(|(letter, _)| *letter);
    let letter = letter.or([1, 2, 4, 8].contains(&size).then_some('u')).ok_or_else(unfit)?;
    let extents: String = shape.iter().map(|extent| format!("{extent}, ")).collect();
    let order = if size == 1 { '|' } else { '<' };
    let mut header = format!(
        "{{'descr': '{order}{letter}{size}', 'fortran_order': False, 'shape': ({extents}), }}"
    );
    // The data starts at a multiple of 64.
    header += &" ".repeat((header.len() + 11).next_multiple_of(64) - header.len() - 11);
    out.write_all(
        &[MAGIC, &[1, 0], &(header.len() as u16 + 1).to_le_bytes(), header.as_bytes(), b"\n"]
            .concat(),
    )?;

    let compact =
        if tensor.is_contiguous() { tensor.clone() } else { tensor.copy_to(Device::CPU)? };
    for start in (0..compact.byte_len()).step_by(PIECE) {
        let len = PIECE.min(compact.byte_len() - start);
        let mut piece = compact.view([len], DataType::U8, start)?.to_bytes()?;
        if dtype == DataType::BOOL {
            piece.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        out.write_all(&piece)?;
    }
    Ok(())
}
