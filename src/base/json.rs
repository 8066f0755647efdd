//! JSON from files, within limits.

use std::io::Read;
use std::ops::Deref;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Error, Result, ensure, error, file, limits};

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_from(&mut file::open(path)?.0)
}

pub(crate) fn read_from<T: DeserializeOwned>(file: &mut dyn Read) -> Result<T> {
    let mut text = Vec::new();
    file.take(limits::JSON_BYTES + 1).read_to_end(&mut text)?;
    parse(&text)
}

/// An error names the field at fault.
pub(crate) fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    check_size(text)?;
    let invalid =
        |cause: &dyn std::fmt::Display| error!(VALUE, "invalid JSON: {:.300}", cause.to_string());
    let text = text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text);
    let mut parser = serde_json::Deserializer::from_slice(text);
    let parsed = serde_path_to_error::deserialize(&mut parser).map_err(|cause| invalid(&cause))?;
    parser.end().map(|()| parsed).map_err(|cause| invalid(&cause))
}

/// Bounds what parsing will allocate. Punctuation inside strings counts too.
pub(crate) fn check_size(text: &[u8]) -> Result<()> {
    let count = |marks: &[u8]| text.iter().filter(|byte| marks.contains(byte)).count();
    let within = |found: usize, limit: usize, what| {
        ensure!(found <= limit, VALUE, "expected at most {limit} {what} of JSON, got {found}");
        Ok(())
    };
    within(text.len(), limits::JSON_BYTES as usize, "bytes")?;
    if text.len() > limits::JSON_OBJECTS {
        within(count(b"{"), limits::JSON_OBJECTS, "objects")?;
        within(count(b"[,:"), limits::JSON_ITEMS, "keys and values")?;
    }
    Ok(())
}

/// A string within the limit on names.
#[derive(Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub(crate) struct Name(pub(crate) String);

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        limits::check_name(&name).map(|()| Self(name))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}
