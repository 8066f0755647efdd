//! The float16 conversions that classic kernels import on machines without instructions for them.

use half::f16;

/// A half in both an integer and a floating-point register.
///
/// Classic kernels expect `__truncdfhf2`'s result in the first, and later code, which may bind to
/// this definition in a C program, in the second. On x86-64 this structure is returned in both.
#[derive(Debug)]
#[repr(C)]
pub struct HalfInBothRegisters(u64, f64);

pub extern "C" fn __gnu_f2h_ieee(value: f32) -> u16 {
    f16::from_f32_const(value).to_bits()
}

pub extern "C" fn __gnu_h2f_ieee(bits: u16) -> f32 {
    f16::from_bits(bits).to_f32_const()
}

pub extern "C" fn __truncdfhf2(value: f64) -> HalfInBothRegisters {
    // The conversion ignores the low word, so fold that into a bit which decides ties.
    let sticky = u64::from(value.to_bits() as u32 != 0) << 32;
    let bits = f16::from_f64_const(f64::from_bits(value.to_bits() | sticky)).to_bits().into();
    HalfInBothRegisters(bits, f64::from_bits(bits))
}
