//! The time evaluator behind front ends' `time_evaluator`.

use std::time::{Duration, Instant};

use crate::base::{Device, Result, ensure};
use crate::device::stream::Stream;
use crate::function::registry::{self, BuiltIns};
use crate::function::{Function, Rest};
use crate::module::Module;
use crate::object::{Value, ValueRef};
use crate::tensor::{Tensor, TensorRef};

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("runtime.RPCTimeEvaluator", create);
    built_ins.add("cache_flush_cpu_non_first_arg", |args: Rest<'_>| {
        args.each().skip(1).try_for_each(|tensor| tensor.map(evict))
    });
    // It reaches any other function by name.
    built_ins.restrict_to_native_callers(&["runtime.RPCTimeEvaluator"]);
}

/// Pushes a host tensor out of the processor's caches, as a model's weights would be between layers.
fn evict(tensor: TensorRef<'_>) {
    const LINE: usize = 64;
    let len =
        if tensor.device().is_host() && tensor.is_contiguous() { tensor.byte_len() } else { 0 };
    for offset in (0..len).step_by(LINE) {
        let line = tensor.address().pointer().cast::<u8>().wrapping_add(offset);
        // SAFETY: the address is inside the tensor, and the instruction changes no value.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_clflush(line);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("dc civac, {}", in(reg) line, options(nostack, preserves_flags));
        }
    }
}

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
    // SAFETY: only native callers reach the evaluator.
    unsafe { registry::get_unchecked(name) }
}

/// Each release of TVM inserted options before the last argument, so their number tells the form.
#[expect(clippy::too_many_arguments, reason = "TVM's signature")]
fn create(
    module: Option<Module>,
    name: &str,
    device_type: i32,
    device_id: i32,
    calls: u32,
    repeats: u32,
    minimum_ms: u32,
    options: Rest<'_>,
) -> Result<Function> {
    let (device, count) = (Device::from_c(device_type, device_id), options.len());
    ensure!(
        [1, 3, 4, 5].contains(&count),
        TYPE,
        "expected 8, 10, 11 or 12 arguments, got {}",
        count + 7
    );
    let (cooldown_ms, repeats_per_cooldown): (u32, u32) = match count {
        1 => (0, 1),
        3 => (options.at(0)?, options.at(1)?),
        _ => (options.at(1)?, options.at(2)?),
    };
    let flush_bytes = if count == 5 { options.at::<usize>(3)? } else { 0 };
    let buffer = || Tensor::zeros::<u8>([flush_bytes], device);
    let prepare = options.at::<Option<&str>>(count - 1)?.filter(|name| !name.is_empty());
    let evaluator = Evaluator {
        function: module.map_or_else(|| global(name), |module| module.function(name))?,
        device,
        calls: calls.max(1),
        repeats,
        minimum: Duration::from_millis(minimum_ms.into()),
        cooldown: Duration::from_millis(cooldown_ms.into()),
        repeats_per_cooldown: repeats_per_cooldown.max(1),
        flush: if flush_bytes > 0 { Some([buffer()?, buffer()?]) } else { None },
        prepare: prepare.map(global).transpose()?,
    };
    Ok(Function::packed(move |args| evaluator.measure(args)))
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
