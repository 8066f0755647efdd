//! A session's process and folder, as the supervisor keeps them.

use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{env, io};

use packrt::Result;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process_group, setpgid, waitid, waitpid,
};
use tempfile::TempDir;

use crate::folder;
use crate::link::{Link, SharedDialect, exception};
use crate::session::Session;

pub(crate) const STOP_SIGNALS: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

/// Dropping it kills the process and whatever that has started, and removes the folder.
pub(crate) struct Process {
    /// It also names the process group.
    id: Pid,
    pub(crate) socket: TcpStream,
    pub(crate) deadline: Option<Instant>,
    timeout: Option<Duration>,
    dialect: SharedDialect,
    span: tracing::Span,
    /// What the client is told at the end.
    farewell: Option<String>,
    _folder: TempDir,
}

impl Process {
    /// `others` are the supervisor's own files, which the child closes.
    ///
    /// # Safety
    /// This process has no other thread, and the client is trusted with native code.
    pub(crate) unsafe fn start(
        socket: TcpStream,
        peer: SocketAddr,
        timeout: Option<Duration>,
        others: &[RawFd],
    ) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("packrt-session-").tempdir()?;
        let (dialect, span) = (SharedDialect::new()?, tracing::info_span!("session", %peer));
        // The child would otherwise draw the same random numbers as the next one.
        let seed = fastrand::u64(..);
        // SAFETY: no other thread can be holding a lock that the child needs.
        let Some(id) = Pid::from_raw(match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error().into()),
            id => id,
        }) else {
            let serve = || {
                let _entered = span.enter();
                fastrand::seed(seed);
                // SAFETY: this is the child, which never returns to the owners of those files.
                unsafe { leave_the_supervisor(others) };
                let outcome = env::set_current_dir(&folder)
                    .map_err(Into::into)
                    .and_then(|()| folder::offer(&env::current_dir()?))
                    .and_then(|()| Session::serve(Link::new(&socket, &dialect)));
                outcome.inspect_err(|error| tracing::warn!("{error}")).is_ok()
            };
            let succeeded = catch_unwind(AssertUnwindSafe(serve)).unwrap_or(false);
            // SAFETY: it ends the child at once, which must not run the supervisor's destructors.
            unsafe { libc::_exit((!succeeded).into()) }
        };
        // Both sides do this, as either may run first.
        let _ = setpgid(Some(id), Some(id));
        span.in_scope(|| tracing::info!(process = id.as_raw_pid(), "started"));
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(Self { id, socket, deadline, timeout, dialect, span, farewell: None, _folder: folder })
    }

    /// Whether it has exited or run out of time. Its id stays taken until it is dropped.
    pub(crate) fn is_over(&mut self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.farewell = match waitid(WaitId::Pid(self.id), options) {
            Ok(None) if self.deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                return false;
            }
            // TVM's clients know a timeout by the first word.
            Ok(None) => Some(format!(
                "RPCSessionTimeoutError: the session has used its {} s; raise `session_timeout`",
                self.timeout.unwrap_or_default().as_secs_f64()
            )),
            Ok(Some(status)) => match (status.terminating_signal(), status.exit_status()) {
                (Some(signal), _) => Some(format!(
                    "RuntimeError: the session's process was ended by signal {signal}"
                )),
                (_, Some(0)) => None,
                _ => {
                    Some("RuntimeError: the session's process failed; see the server's log".into())
                }
            },
            Err(_) => None,
        };
        true
    }

    pub(crate) fn interrupt(mut self) {
        self.farewell = Some("RuntimeError: the server is stopping".into());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process_group(self.id, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.id), WaitOptions::empty()));
        let _entered = self.span.enter();
        match &self.farewell {
            Some(farewell) => tracing::warn!("ended: {farewell}"),
            None => tracing::info!("ended"),
        }
        if let (Some(farewell), Some(dialect)) = (&self.farewell, self.dialect.get()) {
            // A client that reads nothing must not hold the server up.
            let _ = self
                .socket
                .set_nonblocking(true)
                .and_then(|()| self.socket.write_all(&exception(farewell, dialect)));
        }
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// # Safety
/// Nothing uses the files in `others` afterwards.
unsafe fn leave_the_supervisor(others: &[RawFd]) {
    let _ = setpgid(None, None);
    // A supervisor that is killed outright cannot end its sessions.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    // SAFETY: the default actions need no handler, and the caller gives the files up.
    unsafe {
        for signal in STOP_SIGNALS.into_iter().chain([libc::SIGCHLD]) {
            libc::signal(signal, libc::SIG_DFL);
        }
        others.iter().for_each(|file| _ = libc::close(*file));
    }
}
