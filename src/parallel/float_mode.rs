//! The processor's floating-point settings: rounding, and whether tiny numbers are flushed to zero.
//!
//! Each thread has its own, so workers take on their caller's for the length of a launch.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FloatMode(u64);

impl FloatMode {
    /// Runs `body` in this mode. It must not unwind.
    #[inline]
    pub(super) fn during(self, body: impl FnOnce()) {
        let own = Self::current();
        if own != self {
            self.install();
        }
        body();
        if own != self {
            own.install();
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl FloatMode {
    #[inline]
    pub(super) fn current() -> Self {
        /// These only record what has happened.
        const EXCEPTION_FLAGS: u32 = 0x3F;
        let (mut sse, mut x87) = (0u32, 0u16);
        // SAFETY: each instruction stores a control register in a local variable of its size.
        unsafe {
            std::arch::asm!("stmxcsr [{}]", "fnstcw [{}]", in(reg) &raw mut sse, in(reg) &raw mut x87, options(nostack, preserves_flags));
        }
        Self(u64::from(x87) << 32 | u64::from(sse & !EXCEPTION_FLAGS))
    }

    #[cold]
    fn install(self) {
        let (sse, x87) = (self.0 as u32, (self.0 >> 32) as u16);
        // SAFETY: both values were read from these registers. Only tasks run in the mode, as they
        // would on the thread that chose it; the launch protocol computes nothing in floating point.
        unsafe {
            std::arch::asm!("ldmxcsr [{}]", "fldcw [{}]", in(reg) &raw const sse, in(reg) &raw const x87, options(nostack));
        }
    }
}

#[cfg(target_arch = "aarch64")]
impl FloatMode {
    #[inline]
    pub(super) fn current() -> Self {
        let control;
        // SAFETY: it only reads the control register.
        unsafe {
            std::arch::asm!("mrs {}, fpcr", out(reg) control, options(nostack, preserves_flags))
        };
        Self(control)
    }

    #[cold]
    fn install(self) {
        // SAFETY: the value was read from this register. Only tasks run in the mode, as they would
        // on the thread that chose it; the launch protocol computes nothing in floating point.
        unsafe { std::arch::asm!("msr fpcr, {}", in(reg) self.0, options(nostack)) };
    }
}

/// Elsewhere, workers keep their own mode.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl FloatMode {
    pub(super) fn current() -> Self {
        Self(0)
    }

    fn install(self) {}
}
