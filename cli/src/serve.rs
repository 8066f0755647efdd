//! `packrt serve`.

use packrt::Result;

#[derive(clap::Args)]
pub struct Options {
    /// The address to listen on. Whoever can reach it can run any code as you
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; with 0 the system picks one
    #[arg(long, value_name = "PORT", default_value_t = 9090)]
    port: u16,
    /// The name by which clients ask for this kind of machine; it is no password
    #[arg(long, value_name = "KEY")]
    key: Option<String>,
    /// TVM's tracker to register with, as HOST:PORT
    #[arg(long, value_name = "ADDRESS", requires = "key")]
    tracker: Option<String>,
    /// The host to which the tracker sends clients, in place of the address that it sees
    #[arg(long, value_name = "HOST", requires = "tracker")]
    advertise: Option<String>,
}

#[cfg(not(unix))]
pub fn run(_: Options) -> Result<()> {
    let reason = "serve gives each client a forked process, which Windows cannot do; run it in WSL";
    Err(packrt::Error::new(packrt::ErrorKind::UNSUPPORTED, reason))
}

#[cfg(unix)]
pub fn run(given: Options) -> Result<()> {
    // A log that cannot be written must not stop the server.
    let log = tracing_subscriber::fmt().with_target(false).log_internal_errors(false);
    log.with_writer(std::io::stderr).init();
    let mut options = packrt_rpc::Options::default();
    (options.host, options.port, options.key) =
        (given.host, given.port, given.key.unwrap_or_default());
    (options.tracker, options.advertise) = (given.tracker, given.advertise);
    // SAFETY: nothing has started a thread or opened a device, and the help says who is trusted.
    unsafe { packrt_rpc::Server::bind(&options)?.run() }
}
