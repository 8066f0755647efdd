//! Offers the server to TVM's tracker, which hands each offer to one client.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use packrt::Result;
use serde_json::{Value as Json, json};

use crate::wire::{self, invalid};

const MAGIC: i32 = 0x2F271;
const PUT: i32 = 3;
const UPDATE_INFO: i32 = 5;
const GET_PENDING_KEYS: i32 = 7;
const LARGEST_MESSAGE: u64 = 1 << 20;
/// The supervisor waits for the tracker, so this is short.
const PATIENCE: Duration = Duration::from_secs(2);
const PERIOD: Duration = Duration::from_secs(2);
/// How long an offer is kept for a client that has taken it.
const RESERVED: Duration = Duration::from_secs(8);

pub(crate) struct Tracker {
    address: String,
    key: String,
    /// The host that clients are sent to, unless it is the one that the tracker sees.
    advertised: Option<String>,
    port: u16,
    pub(crate) socket: Option<TcpStream>,
    /// The key for one session, and when it was last known to be with the tracker.
    offer: Option<(String, Instant)>,
    pub(crate) next_contact: Instant,
    has_warned: bool,
}

impl Tracker {
    pub(crate) fn new(address: String, key: String, advertised: Option<String>, port: u16) -> Self {
        Self {
            address,
            key,
            advertised,
            port,
            socket: None,
            offer: None,
            next_contact: Instant::now(),
            has_warned: false,
        }
    }

    /// Whether `key` is that of the open offer, which is then used up.
    pub(crate) fn redeem(&mut self, key: &str) -> bool {
        self.next_contact = Instant::now();
        self.offer.take_if(|(offered, _)| offered == key).is_some()
    }

    /// Makes sure that the tracker has an offer. It is only called while no session runs.
    pub(crate) fn keep_in_touch(&mut self) {
        if Instant::now() < self.next_contact {
            return;
        }
        if let Err(error) = self.renew() {
            (self.socket, self.offer) = (None, None);
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "the tracker at {} does not answer, and will be tried again: {error}",
                    self.address
                );
            }
        }
        self.next_contact = Instant::now() + PERIOD;
    }

    fn renew(&mut self) -> Result<()> {
        let socket = match &mut self.socket {
            Some(socket) => socket,
            absent => {
                let socket = absent.insert(connect(&self.address)?);
                let info = json!({"key": format!("server:{}", self.key), "addr": [self.advertised, self.port]});
                tell(socket, &json!([UPDATE_INFO, info]))?;
                tracing::info!("registered with the tracker at {} as {:?}", self.address, self.key);
                self.has_warned = false;
                socket
            }
        };
        if let Some((key, seen)) = &mut self.offer {
            if ask(socket, &json!([GET_PENDING_KEYS]))?
                .as_array()
                .is_some_and(|pending| pending.contains(&json!(key)))
            {
                *seen = Instant::now();
            }
            if seen.elapsed() < RESERVED {
                return Ok(());
            }
        }
        let key = format!("{}:{}", self.key, fastrand::u64(..));
        tell(socket, &json!([PUT, self.key, [self.port, key], self.advertised]))?;
        self.offer = Some((key, Instant::now()));
        Ok(())
    }
}

fn connect(address: &str) -> Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
    }
    let mut socket = outcome?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_nodelay(true)?;
    socket.write_all(&MAGIC.to_le_bytes())?;
    if wire::number(&mut socket)? == MAGIC {
        Ok(socket)
    } else {
        Err(invalid("it is not TVM's tracker"))
    }
}

fn ask(socket: &mut TcpStream, request: &Json) -> Result<Json> {
    let text = request.to_string();
    socket.write_all(&[&(text.len() as i32).to_le_bytes(), text.as_bytes()].concat())?;
    let (len, mut answer) = (wire::number(socket)? as u64, Vec::new());
    socket.take(len.min(LARGEST_MESSAGE)).read_to_end(&mut answer)?;
    serde_json::from_slice(&answer).map_err(|cause| {
        invalid(format!("expected JSON of at most {LARGEST_MESSAGE} bytes: {cause}"))
    })
}

fn tell(socket: &mut TcpStream, request: &Json) -> Result<()> {
    let answer = ask(socket, request)?;
    if answer == 0 { Ok(()) } else { Err(invalid(format!("it answered {answer} to {request}"))) }
}
