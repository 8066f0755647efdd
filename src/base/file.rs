//! Opening, replacing and parsing files, with the checks that all formats share.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use serde_json::Value as Json;

use super::{Result, ensure, error, limits};

/// Opens a regular file and gives its length. Opening a pipe could block for ever.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    ensure!(fs::metadata(path)?.is_file(), VALUE, "expected a regular file");
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    Ok((file, len))
}

/// Replaces `path` with what `write` produces. Readers see the old file or the whole new one.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    // Follow a link, so that the file it names is the one replaced.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let existing = fs::metadata(&path).ok();
    ensure!(existing.as_ref().is_none_or(|old| old.is_file()), VALUE, "expected a regular file");
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let temporary = tempfile::Builder::new()
        .prefix(".packrt-")
        .make_in(folder.unwrap_or(Path::new(".")), |path| File::create_new(path))?;
    if let Some(old) = existing {
        temporary.as_file().set_permissions(old.permissions())?;
    }
    let mut writer = BufWriter::new(temporary.as_file());
    write(&mut writer)?;
    writer.into_inner().map_err(|error| error.into_error())?.sync_all()?;
    temporary.persist(&path).map_err(|error| error.error)?;
    Ok(())
}

pub(crate) fn read_json(path: &Path) -> Result<Json> {
    let mut text = Vec::new();
    open(path)?.0.take(limits::JSON_BYTES + 1).read_to_end(&mut text)?;
    parse_json(&text)
}

/// Bounds what parsing will allocate. Punctuation inside strings counts too.
pub(crate) fn check_json_size(text: &[u8]) -> Result<()> {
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

pub(crate) fn parse_json(text: &[u8]) -> Result<Json> {
    check_json_size(text)?;
    serde_json::from_slice(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text))
        .map_err(|cause| error!(VALUE, "invalid JSON: {cause}"))
}

/// Typed access to JSON, with errors that name the field.
pub(crate) trait JsonExt {
    fn field(&self, name: &str) -> Result<&Json>;
    fn list(&self, what: &str) -> Result<&[Json]>;
    fn text(&self, what: &str) -> Result<&str>;
    fn size(&self, what: &str) -> Result<usize>;

    fn sizes(&self, what: &str) -> Result<Vec<usize>> {
        self.list(what)?.iter().map(|item| item.size(what)).collect()
    }

    fn list_at(&self, name: &str) -> Result<&[Json]> {
        self.field(name)?.list(name)
    }

    fn text_at(&self, name: &str) -> Result<&str> {
        self.field(name)?.text(name)
    }

    fn size_at(&self, name: &str) -> Result<usize> {
        self.field(name)?.size(name)
    }
}

impl JsonExt for Json {
    fn field(&self, name: &str) -> Result<&Json> {
        self.get(name).ok_or_else(|| error!(VALUE, "the field `{name}` is missing"))
    }

    fn list(&self, what: &str) -> Result<&[Json]> {
        self.as_array().map(Vec::as_slice).ok_or_else(|| mismatch(what, "a list", self))
    }

    fn text(&self, what: &str) -> Result<&str> {
        let text = self.as_str().ok_or_else(|| mismatch(what, "a string", self))?;
        let (len, limit) = (text.len(), limits::NAME_BYTES);
        ensure!(len <= limit, VALUE, "expected at most {limit} bytes for `{what}`, got {len}");
        Ok(text)
    }

    fn size(&self, what: &str) -> Result<usize> {
        let size = self.as_u64().map(|size| size as usize);
        size.ok_or_else(|| mismatch(what, "a non-negative integer", self))
    }
}

fn mismatch(what: &str, expected: &str, found: &Json) -> super::Error {
    error!(VALUE, "expected {expected} for `{what}`, got {:.60}", found.to_string())
}
