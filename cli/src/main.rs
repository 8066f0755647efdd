//! The `packrt` command.

mod argument;
mod bench;
mod cache;
mod call;
mod devices;
mod generate;
mod inputs;
mod inspect;
mod library;
mod out_folder;
mod profile;
mod run;
mod serve;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use packrt::{Error, ErrorKind, Result};

// On macOS a compiled library takes TVM's functions from the program's exports.
#[cfg(target_vendor = "apple")]
packrt::export_c_symbols!();

/// Runs, times and inspects what Apache TVM compiles.
///
/// A library is native code: give these commands only libraries that you trust.
#[derive(Parser)]
#[command(name = "packrt", version)]
enum Command {
    /// Call a function of a library once, and print or save its results
    Run(run::Options),
    /// Time a library's loading and repeated calls of a function
    Bench(bench::Options),
    /// Have a language model reply to a prompt, or hold a conversation
    Generate(Box<generate::Options>),
    /// Show a library's modules, functions and needs
    Inspect(inspect::Options),
    /// Let TVM's RPC clients run and tune models on this machine
    Serve(serve::Options),
    /// List the devices of each back end, or say why it has none
    Devices,
    /// List or clear the compiled programs that are kept between runs
    Cache(cache::Options),
}

fn main() -> ExitCode {
    #[cfg(unix)]
    // SAFETY: no handler is installed. A write past `ulimit -f` then fails like any other.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN)
    };
    let takes_text = std::env::args_os().nth(1).is_some_and(|command| command == "generate");
    let shield = |argument| if takes_text { argument } else { shield_negative_number(argument) };
    let command = match Command::try_parse_from(std::env::args_os().map(shield)) {
        Ok(command) => command,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    packrt_llm::register();
    let out = &mut io::stdout();
    let outcome = match command {
        Command::Run(options) => run::run(&options, out),
        Command::Bench(options) => bench::run(&options, out),
        Command::Generate(options) => generate::run(&options, out),
        Command::Inspect(options) => inspect::run(&options, out),
        Command::Serve(options) => serve::run(options),
        Command::Devices => devices::run(out),
        Command::Cache(options) => cache::run(&options, out),
    };
    match outcome {
        // What a shell reports for a program that Ctrl-C ended.
        Err(error) if error.kind() == ErrorKind::CANCELLED => ExitCode::from(130),
        Err(error) if !is_broken_pipe(&error) => {
            let _ = writeln!(io::stderr(), "packrt: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// The parser would take `-1e-3` or `-inf` for flags, so put a space in front.
fn shield_negative_number(argument: OsString) -> OsString {
    match argument.to_str().filter(|text| text.starts_with('-') && text.parse::<f64>().is_ok()) {
        Some(number) => format!(" {number}").into(),
        None => argument,
    }
}

fn is_broken_pipe(error: &Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|source| source.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::new(ErrorKind::VALUE, message))
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
