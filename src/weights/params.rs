//! The format of TVM's `save_param_dict`.

use std::io::Write;

use super::record;
use crate::base::warn_user;
use crate::base::{Context, DataType, Reader, Result, ensure, limits};
use crate::tensor::Tensor;

const MAGIC: u64 = 0xF7E5_8D4F_0504_9CB7;

pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Vec<(String, Tensor)>> {
    reader.magic(MAGIC, "a .params, safetensors or .npz file")?;
    reader.skip(8)?;
    let names = reader.names()?;
    let (offset, named, count) = (reader.offset(), names.len(), reader.count(record::SMALLEST)?);
    ensure!(
        count == named,
        VALUE,
        "expected {named} tensors at offset {offset}, one for each name, found {count}"
    );
    let read_one = |name: String| {
        let tensor = record::read_with(reader, |dtype| dtype).context(|| format!("`{name}`"))?;
        Ok((name, tensor))
    };
    let mut named = names.into_iter().map(read_one).collect::<Result<Vec<_>>>()?;
    // A TVM that has a type for bool never writes `uint1` for it.
    if named.iter().all(|(_, tensor)| tensor.dtype() != DataType::BOOL) {
        for (name, tensor) in &mut named {
            let Some((booleans, is_certain)) = record::as_classic_booleans(tensor)? else {
                continue;
            };
            *tensor = booleans;
            if !is_certain {
                warn_user(format_args!(
                    "`{name}` is read as classic TVM's bool, though its bytes could also be a later \
                     TVM's packed uint1; if they are, save them as uint8"
                ));
            }
        }
    }
    Ok(named)
}

pub(crate) fn write(named: &[(String, Tensor)], out: &mut dyn Write) -> Result<()> {
    out.write_all(&[MAGIC, 0, named.len() as u64].map(u64::to_le_bytes).concat())?;
    for (name, _) in named {
        limits::check_name(name)?;
        out.write_all(&name.len().to_le_bytes())?;
        out.write_all(name.as_bytes())?;
    }
    out.write_all(&named.len().to_le_bytes())?;
    named
        .iter()
        .try_for_each(|(name, tensor)| record::write(tensor, out).context(|| format!("`{name}`")))
}
