use std::io::{self, Read};

use super::{DataType, Result, ensure, error, limits};

/// Decodes TVM's little-endian formats from a source of known length.
///
/// Every length is checked against the bytes that remain before anything is allocated, and errors
/// give the offset. It streams, so weights go from a file straight into their tensors.
pub(crate) struct Reader<'a> {
    source: &'a mut dyn Read,
    offset: u64,
    end: u64,
}

macro_rules! numbers {
    ($($name:ident),*) => {$(
        pub(crate) fn $name(&mut self) -> Result<$name> {
            self.array().map($name::from_le_bytes)
        }
    )*};
}

impl<'a> Reader<'a> {
    pub(crate) fn new(source: &'a mut dyn Read, len: u64) -> Self {
        Self { source, offset: 0, end: len }
    }

    /// Decodes `bytes`, which need not be used up.
    pub(crate) fn decode<T>(
        mut bytes: &[u8],
        decode: impl FnOnce(&mut Reader<'_>) -> Result<T>,
    ) -> Result<T> {
        let len = bytes.len() as u64;
        decode(&mut Reader::new(&mut bytes, len))
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    pub(crate) fn remaining(&self) -> u64 {
        self.end - self.offset
    }

    pub(crate) fn require(&self, bytes: u64) -> Result<()> {
        let (offset, remaining) = (self.offset, self.remaining());
        ensure!(
            bytes <= remaining,
            VALUE,
            "truncated or damaged at offset {offset}: expected {bytes} more bytes, found {remaining}"
        );
        Ok(())
    }

    pub(crate) fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.require(buffer.len() as u64)?;
        self.source.read_exact(buffer)?;
        self.offset += buffer.len() as u64;
        Ok(())
    }

    pub(crate) fn skip(&mut self, bytes: u64) -> Result<()> {
        self.require(bytes)?;
        io::copy(&mut self.source.take(bytes), &mut io::sink())?;
        self.offset += bytes;
        Ok(())
    }

    /// The bytes that remain, for a decoder that is not ours.
    pub(crate) fn stream(&mut self) -> impl Read {
        Remaining(self)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    numbers!(u32, i32, u64, i64, f64);

    /// A type as stored, which the caller validates if it needs to.
    pub(crate) fn dtype(&mut self) -> Result<DataType> {
        let [code, bits, low, high] = self.array()?;
        Ok(DataType::unchecked(code, bits, u16::from_le_bytes([low, high])))
    }

    pub(crate) fn magic(&mut self, expected: u64, what: &str) -> Result<()> {
        let (offset, found) = (self.offset, self.u64()?);
        ensure!(
            found == expected,
            VALUE,
            "expected {what} (magic number {expected:#x}) at offset {offset}, found {found:#x}"
        );
        Ok(())
    }

    /// A count of items that take at least `item_bytes` each.
    pub(crate) fn count(&mut self, item_bytes: u64) -> Result<usize> {
        let count = self.u64()?;
        self.require(count.saturating_mul(item_bytes))?;
        Ok(count as usize)
    }

    /// A count and that many items of at least `item_bytes` each.
    pub(crate) fn list<T>(
        &mut self,
        item_bytes: u64,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let count = self.count(item_bytes)?;
        let mut items = Vec::new();
        items
            .try_reserve_exact(count)
            .map_err(|_| error!(OUT_OF_MEMORY, "cannot allocate a list of {count} items"))?;
        for _ in 0..count {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// `count` plain numbers. Every supported target has the files' byte order.
    pub(crate) fn take<T: bytemuck::Pod>(&mut self, count: usize) -> Result<Vec<T>> {
        let len = count.saturating_mul(size_of::<T>());
        self.require(len as u64)?;
        let mut items = super::zeroed(count)?;
        self.fill(bytemuck::cast_slice_mut(&mut items))?;
        Ok(items)
    }

    /// A count and that many integers.
    pub(crate) fn words(&mut self) -> Result<Vec<i64>> {
        let count = self.count(8)?;
        self.take(count)
    }

    pub(crate) fn bytes(&mut self) -> Result<Vec<u8>> {
        let len = self.count(1)?;
        self.take(len)
    }

    pub(crate) fn name(&mut self) -> Result<String> {
        let (offset, len) = (self.offset, self.count(1)?);
        let limit = limits::NAME_BYTES;
        ensure!(len <= limit, VALUE, "the name at offset {offset} has {len} bytes, over {limit}");
        String::from_utf8(self.take(len)?)
            .map_err(|_| error!(VALUE, "the name at offset {offset} is not UTF-8"))
    }

    pub(crate) fn names(&mut self) -> Result<Vec<String>> {
        self.list(8, Self::name)
    }

    /// A length and a payload, which `decode` cannot read past and need not finish.
    pub(crate) fn framed<T>(&mut self, decode: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let len = self.count(1)? as u64;
        let outer_end = std::mem::replace(&mut self.end, self.offset + len);
        let value = decode(self)?;
        self.skip(self.remaining())?;
        self.end = outer_end;
        Ok(value)
    }
}

struct Remaining<'r, 'a>(&'r mut Reader<'a>);

impl Read for Remaining<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let remaining = self.0.remaining();
        let count = self.0.source.take(remaining).read(buffer)?;
        self.0.offset += count as u64;
        Ok(count)
    }
}
