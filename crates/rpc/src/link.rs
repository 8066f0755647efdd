//! A session's connection, on which the supervisor may have the last word.

use std::io::{BufRead, BufReader, Read, Take, Write};
use std::net::TcpStream;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use packrt::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::wire::{self, Dialect, Item, code, invalid};

/// The most bytes in a packet that is not a tensor's data, such as an uploaded file.
pub(crate) const LARGEST_PACKET: u64 = 4 << 30;

/// The client's dialect, in memory that a session's process shares with the supervisor.
///
/// It reads as none in the middle of an answer, where a message would be taken for data.
pub(crate) struct SharedDialect(NonNull<AtomicU8>);

impl SharedDialect {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: this is a new mapping, at an address that the system picks.
        let page = unsafe {
            mmap_anonymous(
                std::ptr::null_mut(),
                1,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
            )
        };
        Ok(Self(
            NonNull::new(page.map_err(std::io::Error::from)?.cast())
                .expect("a mapping is never at null"),
        ))
    }

    fn cell(&self) -> &AtomicU8 {
        // SAFETY: the page starts out as zeros, and stays mapped until `drop`.
        unsafe { self.0.as_ref() }
    }

    fn set(&self, dialect: Option<Dialect>) {
        self.cell().store(dialect.map_or(0, |dialect| dialect as u8), Ordering::SeqCst);
    }

    pub(crate) fn get(&self) -> Option<Dialect> {
        let stored = self.cell().load(Ordering::SeqCst);
        [Dialect::Classic, Dialect::Ffi].into_iter().find(|dialect| *dialect as u8 == stored)
    }
}

impl Drop for SharedDialect {
    fn drop(&mut self) {
        // SAFETY: `new` mapped this page, and nothing borrows it any more.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), 1) };
    }
}

pub(crate) fn exception(message: &str, dialect: Dialect) -> Vec<u8> {
    wire::packet(code::EXCEPTION, &[Item::Text(message.replace('\0', "\\0").as_bytes())], dialect)
}

pub(crate) struct Link<'a> {
    /// Limited to what is left of the current packet.
    pub(crate) packet: Take<BufReader<&'a TcpStream>>,
    socket: &'a TcpStream,
    dialect: Option<Dialect>,
    shared: &'a SharedDialect,
}

impl<'a> Link<'a> {
    pub(crate) fn new(socket: &'a TcpStream, shared: &'a SharedDialect) -> Self {
        Self { packet: BufReader::new(socket).take(0), socket, dialect: None, shared }
    }

    /// Starts the next packet, and gives its code. A closed connection counts as a request to end.
    pub(crate) fn next_packet(&mut self) -> Result<i32> {
        while self.packet.limit() == 0 {
            if self.packet.get_mut().fill_buf()?.is_empty() {
                return Ok(code::SHUT_DOWN);
            }
            let len = wire::word(self.packet.get_mut())?;
            self.packet.set_limit(len);
        }
        wire::number(&mut self.packet)
    }

    /// The rest of the packet. Memory is only taken as bytes arrive.
    pub(crate) fn rest(&mut self) -> Result<Vec<u8>> {
        let len = self.packet.limit();
        if len > LARGEST_PACKET {
            return Err(invalid(format!(
                "expected a packet of at most {LARGEST_PACKET} bytes, got one of {len}"
            )));
        }
        let mut bytes = Vec::with_capacity(len.min(1 << 16) as usize);
        self.packet.read_to_end(&mut bytes)?;
        self.expect_end().map(|()| bytes)
    }

    pub(crate) fn expect_end(&self) -> Result<()> {
        match self.packet.limit() {
            0 => Ok(()),
            left => Err(invalid(format!("{left} bytes of a packet are missing or to spare"))),
        }
    }

    pub(crate) fn send(&self, parts: &[&[u8]]) -> Result<()> {
        self.shared.set(None);
        parts.iter().try_for_each(|part| { self.socket }.write_all(part))?;
        self.shared.set(self.dialect);
        Ok(())
    }

    /// The client's dialect, which is learned from the first `list` that it sends.
    pub(crate) fn dialect(&mut self, list: &[u8]) -> Result<Dialect> {
        let dialect = match self.dialect {
            Some(known) => return Ok(known),
            None => {
                match [Dialect::Classic, Dialect::Ffi].map(|dialect| wire::items(list, dialect)) {
                    [Ok(_), Ok(_)] => self.ask_dialect()?,
                    [Ok(_), Err(_)] => Dialect::Classic,
                    [Err(_), ffi] => ffi.map(|_| Dialect::Ffi)?,
                }
            }
        };
        self.dialect = Some(dialect);
        self.shared.set(self.dialect);
        Ok(dialect)
    }

    /// Either side may make requests. A client refuses this one, with a message in its own dialect.
    fn ask_dialect(&mut self) -> Result<Dialect> {
        self.send(&[&wire::packet(code::GET_GLOBAL, &[], Dialect::Ffi)])?;
        let (answer, list) = (self.next_packet()?, self.rest()?);
        let is_message = |dialect: &Dialect| {
            matches!(wire::items(&list, *dialect).as_deref(), Ok([Item::Text(_)]))
        };
        let found = [Dialect::Classic, Dialect::Ffi]
            .into_iter()
            .find(is_message)
            .filter(|_| answer == code::EXCEPTION);
        found.ok_or_else(|| {
            invalid(format!("expected the client to refuse a request, got the code {answer}"))
        })
    }
}
