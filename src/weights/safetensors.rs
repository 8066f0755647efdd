//! Safetensors files. The crate of that name handles the header; data is streamed.

use std::io::Write;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::record;
use crate::base::{Context, DataType, Reader, Result, ensure, error, file, limits};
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

pub(super) fn read(reader: &mut Reader<'_>) -> Result<Vec<(String, Tensor)>> {
    let (len, limit) = (reader.count(1)?, limits::JSON_BYTES);
    ensure!(len as u64 <= limit, VALUE, "expected a header of at most {limit} bytes, got {len}");
    let text = reader.take(len)?;
    file::check_json_size(&text)?;
    // This also checks that the tensors follow each other and have the sizes of their shapes.
    let header: Metadata = serde_json::from_slice(&text)
        .map_err(|cause| error!(VALUE, "invalid safetensors header: {cause}"))?;
    reader.require(header.data_len() as u64)?;
    let mut infos: Vec<_> = header.tensors().into_iter().collect();
    infos.sort_by_key(|(_, info)| info.data_offsets);
    let read_one = |(name, info): (String, &TensorInfo)| {
        let known = TYPES.iter().find(|(dtype, _)| *dtype == info.dtype);
        let (_, dtype) =
            known.ok_or_else(|| error!(UNSUPPORTED, "`{name}` has the type {}", info.dtype))?;
        let tensor = record::read_data(reader, &info.shape, dtype.parse()?)
            .context(|| format!("`{name}`"))?;
        Ok((name, tensor))
    };
    infos.into_iter().map(read_one).collect()
}

pub(super) fn write(named: &[(String, Tensor)], out: &mut dyn Write) -> Result<()> {
    // Wide types first, so that a reader that maps the file finds every tensor aligned.
    let mut named: Vec<_> = named.iter().collect();
    named.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().bits()));
    let mut end = 0;
    let describe = |(name, tensor): &&(String, Tensor)| {
        ensure!(name != "__metadata__", VALUE, "safetensors reserves the name `{name}`");
        let own = tensor.dtype();
        let known = TYPES.iter().find(|(_, text)| text.parse::<DataType>().ok() == Some(own));
        let (dtype, _) = *known.ok_or_else(|| {
            error!(UNSUPPORTED, "safetensors cannot hold `{name}`, of type {own}")
        })?;
        let start = end;
        end += tensor.byte_len();
        Ok((
            name.clone(),
            TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets: (start, end) },
        ))
    };
    let infos = named.iter().map(describe).collect::<Result<_>>()?;
    let header = Metadata::new(None, infos).map_err(|cause| error!(VALUE, "{cause}"))?;
    let mut header = serde_json::to_vec(&header).map_err(|cause| error!(VALUE, "{cause}"))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    file::check_json_size(&header)?;
    out.write_all(&header.len().to_le_bytes())?;
    out.write_all(&header)?;
    named.iter().try_for_each(|(_, tensor)| Ok(out.write_all(&tensor.to_bytes()?)?))
}
