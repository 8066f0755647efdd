//! The time evaluator behind front ends' `time_evaluator`.

use std::time::{Duration, Instant};

use super::Entry;
use crate::base::{Context, Device, Result, ensure, error};
use crate::device::stream::Stream;
use crate::function::{CallArgs, Function, registry};
use crate::module::Module;
use crate::object::{Value, ValueRef};
use crate::tensor::Tensor;

pub(super) const UNSAFE: &[Entry] = &[("runtime.RPCTimeEvaluator", create)];

struct Evaluator {
    function: Function,
    device: Device,
    calls: u32,
    repeats: u32,
    minimum: Duration,
    cooldown: Duration,
    repeats_per_cooldown: u32,
    /// Copied before each repeat, to push the function's data out of the caches.
    flush: Option<[Tensor; 2]>,
    prepare: Option<Function>,
}

fn global(name: &str) -> Result<Function> {
    registry::lookup(name.as_bytes())
        .ok_or_else(|| error!(KEY, "no global function is called `{name}`"))
}

/// Each release of TVM inserted arguments before the last, so their number tells the form.
fn create(args: CallArgs<'_>) -> Result<Value> {
    let count = args.len();
    ensure!(
        [8, 10, 11, 12].contains(&count),
        TYPE,
        "{}: expected 8, 10, 11 or 12 arguments, got {count}",
        args.name
    );
    let (name, device) = (args.get(1)?, Device::from_c(args.get(2)?, args.get(3)?));
    let milliseconds =
        |position| args.get::<u32>(position).map(|time| Duration::from_millis(time.into()));
    let cooldown_at = (count > 8).then(|| count.min(11) - 3);
    let flush_bytes = if count == 12 { args.get::<usize>(10)? } else { 0 };
    let buffer = || Tensor::zeros::<u8>([flush_bytes], device);
    let evaluator = Evaluator {
        function: args
            .get::<Option<Module>>(0)?
            .map_or_else(|| global(name), |module| module.function(name))
            .context(|| args.name)?,
        device,
        calls: args.get::<u32>(4)?.max(1),
        repeats: args.get(5)?,
        minimum: milliseconds(6)?,
        cooldown: cooldown_at.map_or(Ok(Duration::ZERO), milliseconds)?,
        repeats_per_cooldown: cooldown_at
            .map_or(Ok(1), |position| args.get::<u32>(position + 1))?
            .max(1),
        flush: if flush_bytes > 0 { Some([buffer()?, buffer()?]) } else { None },
        prepare: args
            .optional::<&str>(count - 1)?
            .filter(|name| !name.is_empty())
            .map(global)
            .transpose()
            .context(|| args.name)?,
    };
    Ok(Function::packed(move |args| evaluator.measure(args)).into())
}

impl Evaluator {
    /// The bytes of one `f64` for each repeat, in seconds per call.
    fn measure(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        self.time(1, args)?;
        let (mut calls, mut seconds) = (self.calls, Vec::new());
        for repeat in 1..=self.repeats {
            self.prepare.as_ref().map(|prepare| prepare.call_packed(args)).transpose()?;
            self.flush.as_ref().map(|[from, to]| to.copy_from(from)).transpose()?;
            let mut elapsed = self.time(calls, args)?;
            while elapsed < self.minimum && calls < u32::MAX {
                let shortfall =
                    self.minimum.div_duration_f64(elapsed.max(Duration::from_micros(1)));
                calls = (f64::from(calls) * shortfall.max(1.5)).ceil() as u32;
                elapsed = self.time(calls, args)?;
            }
            seconds.push(elapsed.as_secs_f64() / f64::from(calls));
            if repeat.is_multiple_of(self.repeats_per_cooldown) {
                std::thread::sleep(self.cooldown);
            }
        }
        Ok(Value::from_bytes(bytemuck::cast_slice(&seconds)))
    }

    fn time(&self, calls: u32, args: &[ValueRef<'_>]) -> Result<Duration> {
        let stream = Stream::current(self.device)?;
        stream.synchronize()?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| self.function.call_packed(args).map(drop))?;
        stream.synchronize().map(|()| start.elapsed())
    }
}
