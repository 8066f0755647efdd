//! Which instructions this processor has.

/// Whether it has the feature that LLVM calls `name`, or `None` for a name that is not known here.
pub(crate) fn has(name: &str) -> Option<bool> {
    macro_rules! detect {
        ($is_detected:ident: [$($same:tt)*] $($llvm:literal => $rust:tt),*) => {
            match name {
                $($same => return Some(std::arch::$is_detected!($same)),)*
                $($llvm => return Some(std::arch::$is_detected!($rust)),)*
                _ => {}
            }
        };
    }
    // The oldest Rust that we support cannot detect this one.
    #[cfg(target_arch = "x86_64")]
    if name == "avxvnni" {
        #[allow(unused_unsafe, reason = "newer compilers call `cpuid` safe")]
        // SAFETY: every x86-64 processor has `cpuid`, and one with AVX2 has its leaf 7.
        return Some(
            has("avx2")? && unsafe { std::arch::x86_64::__cpuid_count(7, 1) }.eax & (1 << 4) != 0,
        );
    }
    #[cfg(target_arch = "x86_64")]
    detect!(
        is_x86_feature_detected: ["sse3" "ssse3" "sse4.1" "sse4.2" "sse4a" "popcnt" "avx" "avx2" "fma"
        "f16c" "bmi2" "lzcnt" "movbe" "gfni" "avx512f" "avx512bw" "avx512cd" "avx512dq"
        "avx512vl" "avx512vnni" "avx512vbmi" "avx512vbmi2" "avx512ifma" "avx512bitalg"
        "avx512vpopcntdq" "avx512bf16" "avx512fp16"] "bmi" => "bmi1"
    );
    #[cfg(target_arch = "aarch64")]
    detect!(is_aarch64_feature_detected: ["neon" "dotprod" "i8mm" "bf16" "sve" "sve2"] "fullfp16" => "fp16");
    None
}
