//! The format of TVM's `save_param_dict`.

use std::io::Write;

use super::record;
use crate::base::{Context, Reader, Result, ensure, limits};
use crate::tensor::Tensor;

const MAGIC: u64 = 0xF7E5_8D4F_0504_9CB7;

pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Vec<(String, Tensor)>> {
    reader.magic(MAGIC, "a .params or safetensors file")?;
    reader.skip(8)?;
    let names = reader.names()?;
    let (offset, named, count) = (reader.offset(), names.len(), reader.count(record::SMALLEST)?);
    ensure!(
        count == named,
        VALUE,
        "expected {named} tensors at offset {offset}, one for each name, found {count}"
    );
    let read_one = |name: String| {
        let tensor = record::read(reader).context(|| format!("`{name}`"))?;
        Ok((name, tensor))
    };
    names.into_iter().map(read_one).collect()
}

pub(crate) fn write(named: &[(String, Tensor)], out: &mut dyn Write) -> Result<()> {
    out.write_all(&[MAGIC, 0, named.len() as u64].map(u64::to_le_bytes).concat())?;
    for (name, _) in named {
        let (len, limit) = (name.len(), limits::NAME_BYTES);
        ensure!(len <= limit, VALUE, "expected a name of at most {limit} bytes, got {len}");
        out.write_all(&name.len().to_le_bytes())?;
        out.write_all(name.as_bytes())?;
    }
    out.write_all(&named.len().to_le_bytes())?;
    named
        .iter()
        .try_for_each(|(name, tensor)| record::write(tensor, out).context(|| format!("`{name}`")))
}
