//! What a client says before its session starts: a key, and perhaps a timeout.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use packrt::Result;
use rustix::net::sockopt;

use crate::wire::{self, invalid};

const MAGIC: i32 = 0xFF271;
const WRONG_KEY: i32 = MAGIC + 2;
pub(crate) const LONGEST_KEY: usize = 4096;
const PATIENCE: Duration = Duration::from_secs(10);
/// After this long a silence, the system starts asking whether the client is still there.
const QUIET: Duration = Duration::from_secs(30);

pub(crate) enum Greeting {
    /// This many more bytes are needed.
    Partial(usize),
    Whole {
        key: String,
        timeout: Option<Duration>,
    },
}

impl Greeting {
    pub(crate) fn parse(mut bytes: &[u8]) -> Result<Self> {
        let given = bytes.len();
        if !MAGIC.to_le_bytes().starts_with(&bytes[..given.min(4)]) {
            return Err(invalid("it does not speak TVM's RPC protocol"));
        }
        let Ok(len) = wire::number(&mut bytes).and_then(|_| wire::number(&mut bytes)) else {
            return Ok(Self::Partial(8 - given));
        };
        let len = usize::try_from(len).ok().filter(|len| *len <= LONGEST_KEY);
        let len =
            len.ok_or_else(|| invalid(format!("expected a key of at most {LONGEST_KEY} bytes")))?;
        let Some(text) = bytes.get(..len) else { return Ok(Self::Partial(len - bytes.len())) };
        let text = String::from_utf8_lossy(text);
        let mut words = text.split_whitespace();
        let key = words.next().and_then(|first| first.strip_prefix("client:"));
        let key = key
            .ok_or_else(|| invalid(format!("expected a client's key, got {text:?}")))?
            .to_owned();
        let timeout = words.find_map(|word| word.strip_prefix("-timeout=")).map(|seconds| {
            let parsed =
                seconds.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            parsed.ok_or_else(|| invalid(format!("expected a timeout in seconds, got {seconds:?}")))
        });
        Ok(Self::Whole { key, timeout: timeout.transpose()? })
    }
}

/// A connection that has no session yet. It never blocks, so a silent one holds nobody up.
pub(crate) struct Caller {
    pub(crate) socket: TcpStream,
    pub(crate) peer: SocketAddr,
    pub(crate) deadline: Instant,
    received: Vec<u8>,
}

impl Caller {
    pub(crate) fn new((socket, peer): (TcpStream, SocketAddr)) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        // Some emulators lack these, and the system's longer times then apply.
        let _ = (
            sockopt::set_tcp_keepidle(&socket, QUIET),
            sockopt::set_tcp_keepintvl(&socket, QUIET / 6),
        );
        // Those only cover a connection on which nothing is waiting to be acknowledged.
        #[cfg(target_os = "linux")]
        let _ = sockopt::set_tcp_user_timeout(&socket, 75_000);
        Ok(Self { socket, peer, deadline: Instant::now() + PATIENCE, received: Vec::new() })
    }

    /// Reads what has arrived, and nothing past the greeting.
    pub(crate) fn listen(&mut self) -> Result<Greeting> {
        loop {
            let greeting = Greeting::parse(&self.received)?;
            let Greeting::Partial(missing) = greeting else { return Ok(greeting) };
            let mut more = vec![0; missing];
            match self.socket.read(&mut more) {
                Ok(0) => return Err(invalid("it hung up before giving its key")),
                Ok(count) => self.received.extend(&more[..count]),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if Instant::now() < self.deadline => return Ok(greeting),
                Err(_) => return Err(invalid(format!("it gave no key within {PATIENCE:?}"))),
            }
        }
    }

    pub(crate) fn refuse(mut self) {
        let _ = self.socket.write_all(&WRONG_KEY.to_le_bytes());
    }

    pub(crate) fn accept(mut self, server_key: &str) -> io::Result<TcpStream> {
        let key = format!("server:{server_key}");
        self.socket.write_all(
            &[&MAGIC.to_le_bytes(), &(key.len() as i32).to_le_bytes(), key.as_bytes()].concat(),
        )?;
        self.socket.set_nonblocking(false).map(|()| self.socket)
    }
}
