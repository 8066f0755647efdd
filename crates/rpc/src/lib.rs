//! A server for Apache TVM's RPC protocol, for Unix systems. `packrt serve` is a command around it.
//!
//! ```no_run
//! let mut options = packrt_rpc::Options::default();
//! options.port = 9090;
//! let server = packrt_rpc::Server::bind(&options)?;
//! // SAFETY: this program has no other thread, and only this machine can connect.
//! unsafe { server.run() }?;
//! # Ok::<(), packrt::Error>(())
//! ```

#![cfg(unix)]

// Each module uses only those listed before it.
mod wire;

mod link;

mod handles;

mod folder;

mod session;

mod process;

mod greeting;

mod tracker;

mod server;

pub use server::{Options, Server};

/// Lets the fuzzer reach the parsers.
#[cfg(fuzzing)]
pub fn parse(bytes: &[u8]) {
    let _ = greeting::Greeting::parse(bytes);
    for dialect in [wire::Dialect::Classic, wire::Dialect::Ffi] {
        if let Ok(items) = wire::items(bytes, dialect) {
            let written = wire::packet(0, &items, dialect);
            assert_eq!(
                wire::items(&written[12..], dialect).expect("it was just written").len(),
                items.len()
            );
        }
    }
}
