//! Hashes a shard while it is read, when its bytes are still in the processor's cache.

use std::hash::Hasher;
use std::io::{self, Read, SeekFrom};

use md5::{Digest, Md5};
use twox_hash::XxHash3_64;

use crate::base::{Result, Source, ensure};

/// A hash of a whole file, in hexadecimal.
#[derive(Clone, Copy)]
pub(super) enum Checksum<'a> {
    Xxh3(&'a str),
    Md5(&'a str),
}

enum Hash {
    Xxh3(Box<XxHash3_64>),
    Md5(Md5),
}

/// A file that hashes each byte the first time that it passes it.
pub(super) struct Checked<'a> {
    file: &'a mut dyn Source,
    position: u64,
    hashed: u64,
    /// The hash so far, and what the index says that it comes to.
    hash: Option<(Hash, &'a str)>,
}

impl<'a> Checked<'a> {
    /// `file` is at its start.
    pub(super) fn new(file: &'a mut dyn Source, checksum: Option<Checksum<'a>>) -> Self {
        let hash = checksum.map(|checksum| match checksum {
            Checksum::Xxh3(expected) => (Hash::Xxh3(Box::default()), expected),
            Checksum::Md5(expected) => (Hash::Md5(Md5::new()), expected),
        });
        Self { file, position: 0, hashed: 0, hash }
    }

    /// Goes on at `offset`. A gap before that is read too, since the checksum covers it.
    pub(super) fn move_to(&mut self, offset: u64) -> Result<()> {
        if self.hash.is_some() && offset > self.hashed {
            self.position = self.file.seek(SeekFrom::Start(self.hashed))?;
            let gap = offset - self.hashed;
            io::copy(&mut self.take(gap), &mut io::sink())?;
        }
        self.position = self.file.seek(SeekFrom::Start(offset))?;
        Ok(())
    }

    /// Fails unless the file's `len` bytes have the checksum.
    pub(super) fn verify(mut self, len: u64) -> Result<()> {
        self.move_to(len)?;
        let Some((hash, expected)) = self.hash else { return Ok(()) };
        let (field, found) = match hash {
            Hash::Xxh3(hash) => ("xxh3_64", format!("{:016x}", hash.finish())),
            Hash::Md5(hash) => {
                ("md5sum", format!("{:032x}", u128::from_be_bytes(hash.finalize().into())))
            }
        };
        ensure!(
            found.eq_ignore_ascii_case(expected),
            VALUE,
            "the shard is damaged: expected the {field} {expected:.64}, got {found}; download or compile it again"
        );
        Ok(())
    }
}

impl Read for Checked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        // Records may overlap.
        let seen = self.hashed.saturating_sub(self.position).min(count as u64);
        let fresh = &buffer[seen as usize..count];
        match &mut self.hash {
            Some((Hash::Xxh3(hash), _)) => hash.write(fresh),
            Some((Hash::Md5(hash), _)) => hash.update(fresh),
            None => {}
        }
        self.position += count as u64;
        self.hashed = self.hashed.max(self.position);
        Ok(count)
    }
}
