//! The supervisor: one thread that greets callers, starts their processes, and clears up after them.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use packrt::{Error, Result};
use rustix::event::{PollFd, PollFlags, poll};

use crate::greeting::{Caller, Greeting, LONGEST_KEY};
use crate::process::{Process, STOP_SIGNALS};
use crate::tracker::Tracker;
use crate::wire::invalid;

/// Sessions and callers at one time. More wait in the system's queue.
const MOST_CONNECTIONS: usize = 128;
/// How long the server takes no connection after the system has refused it one.
const RESPITE: Duration = Duration::from_millis(100);
/// What shows that a client has gone, even while its session is busy.
#[cfg(target_os = "linux")]
const HUNG_UP: PollFlags = PollFlags::RDHUP;
#[cfg(not(target_os = "linux"))]
const HUNG_UP: PollFlags = PollFlags::HUP;

/// Where a [`Server`] listens, and how clients find it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The name or address to listen on. The default, `127.0.0.1`, admits only this machine.
    pub host: String,
    /// The port, by default 9090. With 0 the system picks one.
    pub port: u16,
    /// What clients ask for. It tells kinds of board apart, and is no password.
    pub key: String,
    /// The `HOST:PORT` of TVM's tracker. With one, sessions run one at a time, and only through it.
    pub tracker: Option<String>,
    /// The host to which the tracker sends clients, in place of the address that it sees.
    pub advertise: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 9090,
            key: String::new(),
            tracker: None,
            advertise: None,
        }
    }
}

/// A listening socket that is ready to serve.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    options: Options,
}

impl Server {
    /// Starts to listen.
    ///
    /// ```
    /// # use packrt_rpc::{Options, Server};
    /// let mut options = Options::default();
    /// options.port = 0; // the system picks one
    /// let address = Server::bind(&options)?.address();
    /// assert!(address.ip().is_loopback() && address.port() != 0);
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the address cannot be used, the key has a space in it, or a tracker is given without a key
    /// or a port.
    pub fn bind(options: &Options) -> Result<Self> {
        let Options { host, port, key, tracker, .. } = options;
        if key.contains(char::is_whitespace)
            || key.len() > LONGEST_KEY / 2
            || key.is_empty() && tracker.is_some()
        {
            return Err(invalid(format!(
                "expected a key of one word, which a tracker needs, got {key:?}"
            )));
        }
        let has_port = |tracker: &str| {
            tracker.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
        };
        if let Some(tracker) = tracker.as_deref().filter(|tracker| !has_port(tracker)) {
            return Err(invalid(format!("expected the tracker as HOST:PORT, got {tracker:?}")));
        }
        let listener =
            TcpListener::bind((host.trim_matches(['[', ']']), *port)).map_err(|cause| {
                Error::from(cause).context(format_args!("listening on {host}:{port}"))
            })?;
        listener.set_nonblocking(true)?;
        Ok(Self { address: listener.local_addr()?, listener, options: options.clone() })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the process gets SIGTERM, SIGINT or SIGHUP, and then ends every session.
    ///
    /// Each session is a fork of this process, so it has the global functions registered so far.
    /// The handlers of those signals stay in place afterwards, and no longer end the process.
    ///
    /// # Safety
    /// Whoever can connect may run any native code as this user. The process has no other thread,
    /// and has not used a GPU.
    ///
    /// # Errors
    /// If the system refuses what the server itself needs. A session's failure is only logged.
    pub unsafe fn run(self) -> Result<()> {
        let Options { key, tracker, advertise, .. } = self.options;
        let (signals, port) = (Signals::watch()?, self.address.port());
        // Every session would otherwise build its own table of built-in functions.
        packrt::registry::names();
        tracing::info!("listening on {}", self.address);
        if !self.address.ip().to_canonical().is_loopback() {
            tracing::warn!("whoever can reach {} can run any code as this user", self.address);
        }
        let tracker = tracker.map(|address| Tracker::new(address, key.clone(), advertise, port));
        let mut supervisor = Supervisor {
            listener: self.listener,
            key,
            tracker,
            signals,
            callers: Vec::new(),
            sessions: Vec::new(),
        };
        while !supervisor.signals.says_stop() {
            // SAFETY: the caller has promised all that this asks.
            unsafe { supervisor.turn() }?;
        }
        supervisor.sessions.drain(..).for_each(Process::interrupt);
        tracing::info!("stopped");
        Ok(())
    }
}

/// The signals that stop the server, and the one that says that a session's process has ended.
struct Signals {
    wakes: UnixStream,
    stop: Arc<AtomicBool>,
}

/// Whether the server was started so as to outlive this signal, as by `nohup`.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid action, and with no new one the call only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Signals {
    fn watch() -> io::Result<Self> {
        let ((wakes, waker), stop) = (UnixStream::pair()?, Arc::default());
        wakes.set_nonblocking(true)?;
        let stops: Vec<_> =
            STOP_SIGNALS.into_iter().filter(|signal| !is_ignored(*signal)).collect();
        for signal in &stops {
            signal_hook::flag::register(*signal, Arc::clone(&stop))?;
        }
        for signal in stops.into_iter().chain([libc::SIGCHLD]) {
            signal_hook::low_level::pipe::register(signal, waker.try_clone()?)?;
        }
        Ok(Self { wakes, stop })
    }

    fn says_stop(&mut self) -> bool {
        while self.wakes.read(&mut [0; 64]).is_ok_and(|count| count > 0) {}
        self.stop.load(Ordering::SeqCst)
    }
}

struct Supervisor {
    listener: TcpListener,
    key: String,
    tracker: Option<Tracker>,
    signals: Signals,
    callers: Vec<Caller>,
    sessions: Vec<Process>,
}

impl Supervisor {
    /// Does what is due, and waits until more is.
    ///
    /// # Safety
    /// As for [`Server::run`].
    unsafe fn turn(&mut self) -> Result<()> {
        self.sessions.retain_mut(|session| !session.is_over());
        if let Some(tracker) = self.tracker.as_mut().filter(|_| self.sessions.is_empty()) {
            tracker.keep_in_touch();
        }
        let mut gone = self.wait()?.into_iter();
        self.sessions.retain(|_| gone.next() != Some(true));

        if self.has_room() {
            match self.listener.accept().and_then(Caller::new) {
                Ok(caller) => self.callers.push(caller),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    tracing::warn!("cannot take a connection: {error}");
                    std::thread::sleep(RESPITE);
                }
            }
        }
        for index in (0..self.callers.len()).rev() {
            let peer = self.callers[index].peer;
            let outcome = match self.callers[index].listen() {
                Ok(Greeting::Partial(_)) => continue,
                // SAFETY: our own caller has promised the same.
                Ok(Greeting::Whole { key, timeout }) => unsafe { self.admit(index, &key, timeout) },
                Err(error) => {
                    self.callers.remove(index);
                    Err(error)
                }
            };
            if let Err(error) = outcome {
                tracing::warn!("no session for {peer}: {}", error.message());
            }
        }
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.callers.len() + self.sessions.len() < MOST_CONNECTIONS
    }

    /// Gives, for each session, whether its client has gone.
    fn wait(&self) -> io::Result<Vec<bool>> {
        let sessions = self.sessions.iter().map(|session| (session.socket.as_fd(), HUNG_UP));
        let readable = self
            .callers
            .iter()
            .map(|caller| caller.socket.as_fd())
            .chain([self.signals.wakes.as_fd()]);
        let readable = readable
            .chain(self.has_room().then(|| self.listener.as_fd()))
            .map(|file| (file, PollFlags::IN));
        let mut watched: Vec<_> = sessions
            .chain(readable)
            .map(|(file, events)| PollFd::from_borrowed_fd(file, events))
            .collect();

        let contact = self
            .tracker
            .as_ref()
            .filter(|_| self.sessions.is_empty())
            .map(|tracker| tracker.next_contact);
        let deadlines = self.sessions.iter().filter_map(|session| session.deadline);
        let first =
            deadlines.chain(self.callers.iter().map(|caller| caller.deadline)).chain(contact).min();
        // Some systems take no longer a timeout than a few weeks.
        let timeout = first.map(|first| {
            first.saturating_duration_since(Instant::now()).min(Duration::from_secs(3600))
        });
        match poll(&mut watched, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(watched[..self.sessions.len()].iter().map(|file| !file.revents().is_empty()).collect())
    }

    /// # Safety
    /// As for [`Server::run`].
    unsafe fn admit(&mut self, index: usize, key: &str, timeout: Option<Duration>) -> Result<()> {
        let caller = self.callers.remove(index);
        if !self.tracker.as_mut().map_or(key == self.key, |tracker| tracker.redeem(key)) {
            caller.refuse();
            let expected = if self.tracker.is_some() {
                "a key from the tracker".into()
            } else {
                format!("the key {:?}", self.key)
            };
            return Err(invalid(format!("expected {expected}, got {key:?}")));
        }
        let sockets = self
            .callers
            .iter()
            .map(|caller| &caller.socket)
            .chain(self.sessions.iter().map(|session| &session.socket));
        let sockets = sockets
            .chain(self.tracker.iter().flat_map(|tracker| &tracker.socket))
            .map(AsRawFd::as_raw_fd);
        let own: Vec<RawFd> =
            sockets.chain([self.listener.as_raw_fd(), self.signals.wakes.as_raw_fd()]).collect();
        let (peer, socket) = (caller.peer, caller.accept(&self.key)?);
        // SAFETY: our own caller has promised the same.
        self.sessions.push(unsafe { Process::start(socket, peer, timeout, &own) }?);
        Ok(())
    }
}
