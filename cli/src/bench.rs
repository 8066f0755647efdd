//! `packrt bench`.

use std::io::Write;
use std::time::{Duration, Instant};

use packrt::{ErrorKind, Result, Stream, Value};
use serde_json::json;

use crate::{call, inputs, invalid, mebibytes, profile};

const DEFAULT_TIME: Duration = Duration::from_secs(2);
const FEWEST_RUNS: usize = 10;
const MOST_RUNS: usize = 1_000_000;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    call: call::Options,
    /// How many calls to time [default: as many as take two seconds, and at least ten]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// The size of an axis of the inputs that are made up when none is given [default: 1 for an
    /// input's first axis, and 64 for the others]
    #[arg(long, value_name = "AXIS=SIZE", value_parser = inputs::axis_size)]
    shape: Vec<(String, usize)>,
    /// Also show the time in each kernel, from as many calls again
    #[arg(long)]
    profile: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The process's highest resident size, where the system tells.
fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

/// Gives the call ones or zeros, if the model says what it takes.
fn make_up(options: &Options, call: &mut call::Call, ones: bool) -> Result<bool> {
    let Some(tensors) = inputs::made_up(&call.input_ports, &options.shape, ones, call.device)?
    else {
        return Ok(false);
    };
    for (port, tensor) in call.input_ports.iter().zip(&tensors).filter(|_| ones) {
        eprintln!("packrt: made up {}: {}{:?}", port.name, tensor.dtype(), tensor.shape());
    }
    call.arguments = tensors.into_iter().map(Value::from).collect();
    Ok(true)
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let start = Instant::now();
    let loaded = options.call.load()?;
    let (load, mut call) = (start.elapsed(), options.call.bind(loaded)?);
    let stream = Stream::current(call.device)?;
    let time = |call: &call::Call| {
        let start = Instant::now();
        call.invoke().and_then(|_| stream.synchronize()).map(|()| start.elapsed())
    };
    let is_made_up = call.arguments.is_empty() && make_up(options, &mut call, true)?;
    if !is_made_up && !options.shape.is_empty() {
        return invalid("--shape is for inputs that are made up");
    }
    let first = match time(&call) {
        // A table may have only one row.
        Err(error) if is_made_up && error.kind() == ErrorKind::INPUT => {
            make_up(options, &mut call, false).and_then(|_| time(&call))
        }
        first => first,
    }?;
    let (timed, start, mut times) = (|| time(&call), Instant::now(), Vec::new());
    let wants_more = |done: usize| match options.runs {
        Some(runs) => done < runs as usize,
        None => done < FEWEST_RUNS || done < MOST_RUNS && start.elapsed() < DEFAULT_TIME,
    };
    while wants_more(times.len()) {
        times.push(timed()?);
    }
    times.sort_unstable();
    let runs = times.len();
    let percentile = |percent: usize| times[(runs * percent).div_ceil(100).max(1) - 1];
    let (peak, threads) = (peak_memory(), packrt::parallel::thread_count());
    let kernels = options
        .profile
        .then(|| profile::record(&stream, || (0..runs).try_for_each(|_| timed().map(drop))))
        .transpose()?;

    if options.json {
        let mut report = json!({
            "load_ms": milliseconds(load),
            "first_call_ms": milliseconds(first),
            "runs": runs,
            "threads": threads,
            "min_ms": milliseconds(percentile(0)),
            "median_ms": milliseconds(percentile(50)),
            "p90_ms": milliseconds(percentile(90)),
            "p99_ms": milliseconds(percentile(99)),
            "max_ms": milliseconds(percentile(100)),
            "peak_memory_bytes": peak,
        });
        if let Some(kernels) = kernels {
            let row = |kernel: &profile::Kernel| json!({"name": kernel.name, "calls": kernel.calls as f64 / runs as f64, "ms": milliseconds(kernel.time) / runs as f64});
            report["kernels"] = kernels.iter().map(row).collect();
        }
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "load         {load:.3?}\nfirst call   {first:.3?}")?;
    writeln!(out, "median       {:.3?} over {runs} calls on {threads} threads", percentile(50))?;
    writeln!(
        out,
        "tail         p90 {:.3?}, p99 {:.3?}, max {:.3?}",
        percentile(90),
        percentile(99),
        percentile(100)
    )?;
    writeln!(
        out,
        "peak memory  {}",
        peak.map_or("unknown".into(), |peak| format!("{:.1} MiB", mebibytes(peak)))
    )?;
    if let Some(kernels) = kernels {
        let total: Duration = kernels.iter().map(|kernel| kernel.time).sum();
        writeln!(out, "in kernels   {:.3?} of each profiled call", total / runs as u32)?;
        writeln!(out, "\n share        time  calls  kernel (for each call of the function)")?;
        for kernel in kernels {
            let share = 100.0 * kernel.time.div_duration_f64(total);
            writeln!(
                out,
                "{share:5.1}% {:>11.3?} {:6}  {}",
                kernel.time / runs as u32,
                kernel.calls / runs,
                kernel.name
            )?;
        }
    }
    Ok(())
}
