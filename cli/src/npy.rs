//! NumPy's `.npy` files.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::Path;

use npyz::{
    AutoSerialize, DType, Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder,
};
use packrt::{Complex, DataType, Element, Result, Tensor, f16};

use crate::invalid;

/// The header's bytes. npyz trusts its length, and takes exponential time over nested brackets.
fn read_header(file: &mut impl Read) -> Result<Vec<u8>> {
    const LONGEST: u32 = 1 << 16;
    const MOST_BRACKETS: usize = 8;
    let mut header = Vec::new();
    file.take(12).read_to_end(&mut header)?;
    let end = match header[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, a, b, _, _] => {
            10 + u32::from_le_bytes([a, b, 0, 0])
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', _, _, a, b, c, d] => {
            u32::from_le_bytes([a, b, c, d]).saturating_add(12)
        }
        _ => return Ok(header),
    };
    if end > LONGEST {
        return invalid(format!("expected a header of at most {LONGEST} bytes, got {end}"));
    }
    file.take(end.saturating_sub(12).into()).read_to_end(&mut header)?;
    if header.iter().filter(|byte| b"([{".contains(byte)).count() > MOST_BRACKETS {
        return invalid("expected an array of numbers, got records or a damaged header");
    }
    Ok(header)
}

/// Reads a file in any order and byte order. With `bits_as`, its elements are taken as that type.
pub fn read(path: &Path, bits_as: Option<DataType>) -> Result<Tensor> {
    let mut file = BufReader::new(File::open(path)?);
    let header = NpyHeader::from_reader(&read_header(&mut file)?[..])
        .or_else(|cause| invalid(format!("expected a .npy file: {cause}")))?;
    let DType::Plain(stored) = header.dtype() else {
        return invalid("expected an array of numbers, got records");
    };
    let item = stored.size_field() as usize;
    let family = match stored.type_char() {
        TypeChar::Bool => "bool",
        TypeChar::Int => "int",
        TypeChar::Uint => "uint",
        TypeChar::Float if item <= 8 => "float",
        TypeChar::Complex if item <= 16 => "complex",
        // This is how NumPy saves the types of ml_dtypes.
        TypeChar::RawData if bits_as.is_some() => "",
        _ => {
            return invalid(format!(
                "expected an array of numbers, got the type {stored}; for raw bits, write FILE.npy:DTYPE"
            ));
        }
    };
    let dtype = bits_as.map_or_else(|| format!("{family}{}", item * 8).parse(), Ok)?;
    if dtype.item_size() != Some(item) {
        return invalid(format!("cannot take elements of {item} bytes as {dtype}"));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    if stored.endianness() == Endianness::Big {
        bytes
            .chunks_mut(if family == "complex" { item / 2 } else { item })
            .for_each(<[u8]>::reverse);
    }
    let mut shape: Vec<_> = header.shape().iter().map(|extent| *extent as usize).collect();
    if header.order() == Order::C {
        return Tensor::from_bytes(&bytes, shape, dtype);
    }
    shape.reverse();
    Tensor::from_bytes(&bytes, &shape, dtype)?.permute((0..shape.len()).rev().collect::<Vec<_>>())
}

/// Replaces `path` whole. A type that NumPy lacks is written as unsigned integers of its size.
pub fn write(path: &Path, tensor: &Tensor) -> Result<()> {
    let write = match (tensor.dtype(), tensor.dtype().item_size()) {
        (DataType::BOOL, _) => write_as::<bool>,
        (DataType::I8, _) => write_as::<i8>,
        (DataType::I16, _) => write_as::<i16>,
        (DataType::I32, _) => write_as::<i32>,
        (DataType::I64, _) => write_as::<i64>,
        (DataType::F16, _) => write_as::<f16>,
        (DataType::F32, _) => write_as::<f32>,
        (DataType::F64, _) => write_as::<f64>,
        (DataType::COMPLEX64, _) => write_as::<Complex<f32>>,
        (DataType::COMPLEX128, _) => write_as::<Complex<f64>>,
        (_, Some(1)) => write_as::<u8>,
        (_, Some(2)) => write_as::<u16>,
        (_, Some(4)) => write_as::<u32>,
        (_, Some(8)) => write_as::<u64>,
        (dtype, _) => return invalid(format!("a .npy file cannot hold {dtype}")),
    };
    let temporary = tempfile::Builder::new()
        .make_in(path.with_file_name("."), |path| File::create_new(path))?;
    let mut out = BufWriter::new(temporary.as_file());
    write(tensor, &mut out)?;
    out.into_inner().map_err(|failure| failure.into_error())?;
    Ok(temporary.persist(path).map(drop).map_err(|failure| failure.error)?)
}

fn write_as<T: Element + AutoSerialize>(tensor: &Tensor, out: &mut dyn Write) -> Result<()> {
    let elements =
        Tensor::from_bytes(&tensor.to_bytes()?, tensor.shape(), T::DTYPE)?.to_vec::<T>()?;
    let shape: Vec<_> = tensor.shape().iter().map(|extent| *extent as u64).collect();
    let mut writer =
        WriteOptions::<T>::new().default_dtype().shape(&shape).writer(out).begin_nd()?;
    writer.extend(elements)?;
    Ok(writer.finish()?)
}
