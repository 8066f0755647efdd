//! Safetensors files. The crate of that name handles the header; data is streamed.

use std::collections::BTreeMap;
use std::io::Write;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::record;
use super::source::Contents;
use crate::base::{Context, DataType, Reader, Result, ensure, error, json, limits};
use crate::tensor::Tensor;

const TYPES: [(Dtype, &str); 22] = [
    (Dtype::BOOL, "bool"),
    (Dtype::I8, "int8"),
    (Dtype::I16, "int16"),
    (Dtype::I32, "int32"),
    (Dtype::I64, "int64"),
    (Dtype::U8, "uint8"),
    (Dtype::U16, "uint16"),
    (Dtype::U32, "uint32"),
    (Dtype::U64, "uint64"),
    (Dtype::F16, "float16"),
    (Dtype::BF16, "bfloat16"),
    (Dtype::F32, "float32"),
    (Dtype::F64, "float64"),
    (Dtype::C64, "complex64"),
    (Dtype::F8_E4M3, "float8_e4m3fn"),
    (Dtype::F8_E4M3FNUZ, "float8_e4m3fnuz"),
    (Dtype::F8_E5M2, "float8_e5m2"),
    (Dtype::F8_E5M2FNUZ, "float8_e5m2fnuz"),
    (Dtype::F8_E8M0, "float8_e8m0fnu"),
    (Dtype::F6_E2M3, "float6_e2m3fn"),
    (Dtype::F6_E3M2, "float6_e3m2fn"),
    (Dtype::F4, "float4_e2m1fn"),
];

pub(super) fn read(reader: &mut Reader<'_>, contents: &mut Contents) -> Result<()> {
    let (len, limit) = (reader.count(1)?, limits::JSON_BYTES);
    ensure!(len as u64 <= limit, VALUE, "expected a header of at most {limit} bytes, got {len}");
    let text = reader.take(len)?;
    json::check_size(&text)?;
    // This also checks that the tensors follow each other and have the sizes of their shapes.
    let header: Metadata = serde_json::from_slice(&text)
        .map_err(|cause| error!(VALUE, "invalid safetensors header: {cause}"))?;
    reader.require(header.data_len() as u64)?;
    let mut infos: Vec<_> = header.tensors().into_iter().collect();
    infos.sort_by_key(|(_, info)| info.data_offsets);
    contents.metadata.extend(header.metadata().clone().unwrap_or_default());
    for (name, info) in infos {
        limits::check_name(&name)?;
        let known = TYPES.iter().find(|(dtype, _)| *dtype == info.dtype);
        let (_, dtype) =
            known.ok_or_else(|| error!(UNSUPPORTED, "`{name}` has the type {}", info.dtype))?;
        let tensor = record::read_data(reader, &info.shape, dtype.parse()?)
            .context(|| format!("`{name}`"))?;
        contents.named.push((name, tensor));
    }
    Ok(())
}

pub(super) fn write(
    named: &[(String, Tensor)],
    metadata: &BTreeMap<String, String>,
    out: &mut dyn Write,
) -> Result<()> {
    // Wide types first, so that a reader that maps the file finds every tensor aligned.
    let mut named: Vec<_> = named.iter().collect();
    named.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().bits()));
    let mut end = 0;
    let describe = |(name, tensor): &&(String, Tensor)| {
        ensure!(name != "__metadata__", VALUE, "safetensors reserves the name `{name}`");
        limits::check_name(name)?;
        let (own, shape) = in_single_lanes(tensor);
        let known = TYPES.iter().find(|(_, text)| text.parse::<DataType>().ok() == Some(own));
        let (dtype, _) = *known.ok_or_else(|| {
            error!(UNSUPPORTED, "safetensors cannot hold `{name}`, of type {own}")
        })?;
        let start = end;
        end += tensor.byte_len();
        Ok((name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }))
    };
    let infos = named.iter().map(describe).collect::<Result<_>>()?;
    let metadata = (!metadata.is_empty()).then(|| metadata.clone().into_iter().collect());
    let header = Metadata::new(metadata, infos).map_err(|cause| error!(VALUE, "{cause}"))?;
    let mut header = serde_json::to_vec(&header).map_err(|cause| error!(VALUE, "{cause}"))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    json::check_size(&header)?;
    out.write_all(&header.len().to_le_bytes())?;
    out.write_all(&header)?;
    named.iter().try_for_each(|(_, tensor)| Ok(out.write_all(&tensor.to_bytes()?)?))
}

/// PyTorch counts a byte of two float4 values as one element, and this format as two.
fn in_single_lanes(tensor: &Tensor) -> (DataType, Vec<usize>) {
    let (dtype, mut shape) = (tensor.dtype(), tensor.shape().to_vec());
    if dtype.bits() >= 8 || dtype.lanes() == 1 {
        return (dtype, shape);
    }
    let last = shape.pop().unwrap_or(1);
    shape.push(last * usize::from(dtype.lanes()));
    (DataType::unchecked(dtype.code(), dtype.bits(), 1), shape)
}
