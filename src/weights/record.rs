//! TVM's serialised tensor, which `.params` files and compiled models are made of.

use std::io::Write;

use crate::base::{DataType, Device, Reader, Result, ensure, limits, pages};
use crate::device::pool::Purpose;
use crate::tensor::{Tensor, layout};

const MAGIC: u64 = 0xDD5E_40F0_96B4_A13F;
/// The size of a record with no axes and no data.
pub(crate) const SMALLEST: u64 = 40;

/// Reads packed elements straight into a new tensor.
pub(super) fn read_data(
    reader: &mut Reader<'_>,
    shape: &[usize],
    dtype: DataType,
) -> Result<Tensor> {
    reader.require(layout::byte_len(shape, dtype)? as u64)?;
    let tensor = Tensor::allocate(shape, dtype, Device::CPU, Purpose::Lasting)?;
    pages::fill_fresh(&mut tensor.write_bytes()?, |piece| reader.fill(piece))?;
    Ok(tensor)
}

/// TVM counts a whole byte for an element that is narrower.
fn stored_len(shape: &[usize], dtype: DataType) -> Result<usize> {
    layout::byte_len(shape, if dtype.item_bits() < 8 { DataType::U8 } else { dtype })
}

/// Reads a record that either generation may have written.
pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Tensor> {
    let tensor = read_with(reader, |dtype| dtype)?;
    Ok(as_classic_booleans(&tensor)?.map_or(tensor, |(booleans, _)| booleans))
}

/// A `uint1` record's bytes as booleans, if they can be that, and whether nothing speaks against it.
///
/// Classic TVM has a boolean in each byte. Later releases state the same size, but pack eight
/// elements into each of the first bytes, and the rest means nothing.
pub(super) fn as_classic_booleans(tensor: &Tensor) -> Result<Option<(Tensor, bool)>> {
    let stored = (tensor.dtype() == DataType::CLASSIC_BOOL).then(|| tensor.unpacked_bytes());
    let Some(stored) = stored.flatten() else { return Ok(None) };
    let bytes = stored.read::<u8>()?;
    if bytes.iter().any(|byte| *byte > 1) {
        return Ok(None);
    }
    // Both readings agree on the first element.
    let last_true = bytes.iter().rposition(|byte| *byte == 1).unwrap_or(0);
    let is_certain = last_true == 0 || last_true >= tensor.byte_len();
    Ok(Some((stored.view(tensor.shape(), DataType::BOOL, 0)?, is_certain)))
}

/// Reads a record whose type code `translate` interprets.
pub(crate) fn read_with(
    reader: &mut Reader<'_>,
    translate: fn(DataType) -> DataType,
) -> Result<Tensor> {
    let offset = reader.offset();
    reader.magic(MAGIC, "a tensor")?;
    // A reserved word and the device, which is always the CPU.
    reader.skip(16)?;
    let (rank, limit) = (reader.u32()? as usize, limits::RANK);
    ensure!(rank <= limit, VALUE, "the tensor at offset {offset} has {rank} axes, over {limit}");
    let dtype = translate(reader.dtype()?).checked()?;
    let shape = (0..rank).map(|_| reader.i64()).collect::<Result<Vec<_>>>()?;
    let shape = layout::unsigned(&shape)?;
    let (expected, stated) = (stored_len(shape, dtype)?, reader.u64()?);
    ensure!(
        stated == expected as u64,
        VALUE,
        "the {dtype} tensor of shape {shape:?} at offset {offset} needs {expected} bytes, but states {stated}"
    );
    if dtype.item_bits() >= 8 {
        return read_data(reader, shape, dtype);
    }
    // Classic kernels use every byte; later ones use the packed part at the start.
    read_data(reader, &[expected], DataType::U8)?.view(shape, dtype, 0)
}

pub(super) fn write(tensor: &Tensor, out: &mut dyn Write) -> Result<()> {
    let dtype = tensor.dtype();
    ensure!(
        dtype != DataType::CLASSIC_BOOL,
        UNSUPPORTED,
        "this format cannot hold packed {dtype}, which it uses for bool"
    );
    // A narrow tensor that came from such a file gives back every byte that it came with.
    let unpacked = tensor.unpacked_bytes().filter(|bytes| bytes.len() == tensor.storage().len);
    let mut data = unpacked.as_ref().unwrap_or(tensor).to_bytes()?;
    data.resize(stored_len(tensor.shape(), dtype)?, 0);
    let mut header = [MAGIC, 0].map(u64::to_le_bytes).concat();
    header.extend(
        [Device::CPU.kind().code(), 0, tensor.shape().len() as i32].map(i32::to_le_bytes).concat(),
    );
    header.extend([[dtype.code(), dtype.bits()], dtype.lanes().to_le_bytes()].concat());
    header
        .extend(tensor.shape().iter().chain([&data.len()]).flat_map(|number| number.to_le_bytes()));
    out.write_all(&header)?;
    Ok(out.write_all(&data)?)
}
