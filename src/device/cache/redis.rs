//! The store on a Redis or Valkey server.
//!
//! It needs six commands and one deadline over all of an exchange, where client libraries time each
//! read, so it speaks the protocol itself.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use super::{Key, Store};
use crate::base::{Context, Result, ensure, error, fail, locked};

const PREFIX: &str = "packrt:program:";
const DEFAULT_PORT: u16 = 6379;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a server that failed is left alone, so that a model's many programs share one wait.
const PAUSE: Duration = Duration::from_secs(30);
/// Entries of old models and drivers go by themselves after 30 days without use.
const LIFETIME_SECONDS: &[u8] = b"2592000";
const SCAN_LIMIT: Duration = Duration::from_secs(60);
const LINE_BYTES: u64 = 4096;
/// The deepest reply, which is `SCAN`'s.
const NESTING: usize = 2;

/// A store on a Redis 6.2 or later, or Valkey, server that several machines share.
///
/// The connection is not encrypted, and entries are code: use a network and a server that you trust.
pub struct Redis {
    /// Host and port.
    address: String,
    /// The commands that open each connection.
    greeting: Vec<Vec<u8>>,
    timeout: Duration,
    failed_at: Mutex<Option<Instant>>,
}

impl Redis {
    /// A store at `redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]`. Nothing is sent yet.
    ///
    /// # Errors
    /// If the URL has another form.
    pub fn new(url: &str) -> Result<Self> {
        // The URL is not quoted, since it may hold a password.
        let invalid = || error!(VALUE, "expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]");
        let rest =
            url.strip_prefix("redis://").or(url.strip_prefix("valkey://")).ok_or_else(invalid)?;
        let (login, rest) =
            rest.rsplit_once('@').map_or((None, rest), |(login, rest)| (Some(login), rest));
        let (place, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
            Some((host, port)) => (host, port.parse().map_err(|_| invalid())?),
            None => (place, DEFAULT_PORT),
        };
        if host.is_empty() || !database.bytes().all(|digit| digit.is_ascii_digit()) {
            return Err(invalid());
        }
        let mut greeting = Vec::new();
        if let Some(login) = login {
            let (user, password) = login.split_once(':').ok_or_else(invalid)?;
            let user =
                unescape(if user.is_empty() { "default" } else { user }).ok_or_else(invalid)?;
            greeting.push(encode(&[b"AUTH", &user, &unescape(password).ok_or_else(invalid)?]));
        }
        if !database.is_empty() {
            greeting.push(encode(&[b"SELECT", database.as_bytes()]));
        }
        let address = format!("{host}:{port}");
        Ok(Self { address, greeting, timeout: DEFAULT_TIMEOUT, failed_at: Mutex::default() })
    }

    /// Sets how long one operation may take, from finding the host to the last byte; by default 1 s.
    ///
    /// After a connection fails or runs out of time, operations fail at once for 30 s.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    #[cfg(fuzzing)]
    pub(crate) fn read_only(mut reply: &[u8]) -> Result<()> {
        read_reply(&mut reply, NESTING).map(drop)
    }

    fn command(&self, words: &[&[u8]]) -> Result<Reply> {
        let paused = locked(&self.failed_at).is_some_and(|failure| failure.elapsed() < PAUSE);
        ensure!(!paused, IO, "{self}: left alone for {PAUSE:?} after a failure");
        let commands = [&self.greeting[..], &[encode(words)]].concat();
        let (address, timeout, (sender, receiver)) =
            (self.address.clone(), self.timeout, mpsc::channel());
        // Looking up a host has no time limit, so the caller waits for a thread instead.
        std::thread::Builder::new()
            .name("packrt-redis".into())
            .spawn(move || sender.send(exchange(&address, &commands, timeout)).is_ok())?;
        let outcome = receiver.recv_timeout(timeout);
        let outcome = outcome.unwrap_or_else(|_| Err(error!(IO, "no answer within {timeout:?}")));
        match outcome
            .inspect_err(|_| *locked(&self.failed_at) = Some(Instant::now()))
            .context(|| self)?
        {
            Reply::Refusal(reason) => fail!(IO, "{self}: {reason}"),
            reply => Ok(reply),
        }
    }
}

/// Undoes a URL's `%XX` escapes.
fn unescape(text: &str) -> Option<Vec<u8>> {
    let mut parts = text.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (code, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(code, 16).ok()?);
        bytes.extend_from_slice(rest.as_bytes());
    }
    Some(bytes)
}

fn encode(words: &[&[u8]]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words {
        for part in [format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"] {
            bytes.extend_from_slice(part);
        }
    }
    bytes
}

enum Reply {
    /// A status, a number or null.
    Other,
    Refusal(String),
    Bytes(Vec<u8>),
    List(Vec<Reply>),
}

/// Gives the last command's reply, or the first refusal.
fn exchange(address: &str, commands: &[Vec<u8>], timeout: Duration) -> Result<Reply> {
    let mut connection = BufReader::new(Connection::open(address, timeout)?);
    let mut reply = Reply::Other;
    for command in commands {
        connection.get_mut().write_all(command)?;
        reply = read_reply(&mut connection, NESTING)?;
        if matches!(reply, Reply::Refusal(_)) {
            break;
        }
    }
    Ok(reply)
}

/// Allocates only for bytes that have arrived, whatever lengths are claimed.
fn read_reply(source: &mut impl BufRead, depth: usize) -> Result<Reply> {
    let mut line = String::new();
    source.take(LINE_BYTES).read_line(&mut line)?;
    let invalid = || error!(IO, "expected a Redis reply, got {line:.40?}");
    let parts = line.strip_suffix("\r\n").and_then(|line| line.split_at_checked(1));
    let (sort, rest) = parts.ok_or_else(invalid)?;
    Ok(match (sort, rest.parse::<u32>()) {
        ("+" | ":", _) => Reply::Other,
        ("$" | "*", _) if rest == "-1" => Reply::Other,
        ("-", _) => Reply::Refusal(rest.into()),
        ("$", Ok(len)) => {
            let mut bytes = Vec::new();
            source.take(len.into()).read_to_end(&mut bytes)?;
            source.read_exact(&mut [0; 2])?;
            Reply::Bytes(bytes)
        }
        ("*", Ok(len)) if depth > 0 => {
            Reply::List((0..len).map(|_| read_reply(source, depth - 1)).collect::<Result<_>>()?)
        }
        _ => return Err(invalid()),
    })
}

/// A socket whose reads and writes share one time limit.
struct Connection {
    socket: TcpStream,
    start: Instant,
    timeout: Duration,
}

fn time_left(start: Instant, timeout: Duration) -> io::Result<Duration> {
    let left = timeout.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
    left.ok_or_else(|| io::ErrorKind::TimedOut.into())
}

impl Connection {
    fn open(address: &str, timeout: Duration) -> io::Result<Self> {
        let (start, mut outcome) = (Instant::now(), Err(io::ErrorKind::NotFound.into()));
        for address in address.to_socket_addrs()? {
            outcome = TcpStream::connect_timeout(&address, time_left(start, timeout)?);
            if outcome.is_ok() {
                break;
            }
        }
        let socket = outcome?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, start, timeout })
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.set_read_timeout(Some(time_left(self.start, self.timeout)?))?;
        self.socket.read(buffer)
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.set_write_timeout(Some(time_left(self.start, self.timeout)?))?;
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn name(key: Key) -> Vec<u8> {
    format!("{PREFIX}{key}").into_bytes()
}

impl Store for Redis {
    fn get(&self, key: Key) -> Result<Option<Vec<u8>>> {
        Ok(match self.command(&[b"GETEX", &name(key), b"EX", LIFETIME_SECONDS])? {
            Reply::Bytes(bytes) => Some(bytes),
            _ => None,
        })
    }

    fn put(&self, key: Key, bytes: &[u8]) -> Result<()> {
        self.command(&[b"SET", &name(key), bytes, b"EX", LIFETIME_SECONDS]).map(drop)
    }

    fn remove(&self, key: Key) -> Result<()> {
        self.command(&[b"DEL", &name(key)]).map(drop)
    }

    fn keys(&self) -> Result<Vec<Key>> {
        let (mut keys, mut cursor, pattern) = (Vec::new(), b"0".to_vec(), format!("{PREFIX}*"));
        let start = Instant::now();
        loop {
            ensure!(start.elapsed() < SCAN_LIMIT, IO, "{self}: no end of keys in {SCAN_LIMIT:?}");
            let page =
                self.command(&[b"SCAN", &cursor, b"MATCH", pattern.as_bytes(), b"COUNT", b"1000"])?;
            let page = if let Reply::List(page) = page { page } else { Vec::new() };
            let [Reply::Bytes(next), Reply::List(names)] = &page[..] else {
                fail!(IO, "{self}: expected a cursor and a list of keys");
            };
            keys.extend(names.iter().filter_map(|name| match name {
                Reply::Bytes(name) => {
                    str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.parse::<Key>().ok()
                }
                _ => None,
            }));
            if next == b"0" {
                // A scan may return a key twice.
                keys.sort();
                keys.dedup();
                return Ok(keys);
            }
            cursor.clone_from(next);
        }
    }
}

/// Shows no password.
impl fmt::Display for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "redis://{}", self.address)
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Redis({})", self.address)
    }
}
