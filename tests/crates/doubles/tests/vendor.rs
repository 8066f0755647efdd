//! The back ends' declarations, against the vendors' real headers and libraries.
//!
//! `VENDOR_FLAGS` finds the headers, and `VENDOR_LIBRARIES` lists the driver and then the compiler.

#[path = "../../../rust/support/mod.rs"]
mod support;

use std::mem::offset_of;
use std::process::Command;

use packrt::{Device, Tensor};

use crate::support::{assert_fails, isolated_with};

struct Declaration {
    symbols: &'static [&'static str],
    /// Each parameter's size, and that of what it points to if that is a number or a pointer.
    parameters: Vec<(usize, Option<usize>)>,
}

fn parameter<T>() -> (usize, Option<usize>) {
    let name = std::any::type_name::<T>();
    let target = name.strip_prefix("*mut ").or(name.strip_prefix("*const "));
    let target_size = target.and_then(|target| match target {
        "i32" | "f32" => Some(4),
        "u64" => Some(8),
        _ if target == "usize" || target.starts_with('*') => Some(8),
        _ => None,
    });
    (size_of::<T>(), target_size)
}

/// Replaces the library's macro of this name, so that its `sys.rs` files list their functions.
macro_rules! list_functions {
    ($($(#[$doc:meta])* $table:ident {
        $($method:ident($($name:ident: $type:ty),*) = $($symbol:ident)|+;)+
    })+) => {
        pub(crate) fn declarations() -> Vec<crate::Declaration> {
            vec![$($(crate::Declaration {
                symbols: &[$(stringify!($symbol)),+],
                parameters: vec![$(crate::parameter::<$type>()),*],
            },)+)+]
        }
    };
}
use list_functions as functions;

#[allow(dead_code, reason = "constants are read from the text")]
#[path = "../../../../src/backend/cuda/sys.rs"]
mod cuda;
#[allow(dead_code, reason = "constants are read from the text")]
#[path = "../../../../src/backend/cuda_family/sys.rs"]
mod family;
#[allow(dead_code, reason = "constants are read from the text")]
#[path = "../../../../src/backend/rocm/sys.rs"]
mod rocm;

const CUDA_SOURCE: &str = include_str!("../../../../src/backend/cuda/sys.rs");
const FAMILY_SOURCE: &str = include_str!("../../../../src/backend/cuda_family/sys.rs");
const ROCM_SOURCE: &str = include_str!("../../../../src/backend/rocm/sys.rs");

/// Has `cuda.h` declare the earlier forms of its functions too, which drivers still export.
const EVERY_VERSION: &str = "#define __CUDA_API_VERSION_INTERNAL\n";

const PRELUDE: &str = "
#include <stddef.h>
template <class T> T value();
template <class R, class... T> R result(R (*)(T...));
template <class R, class... T> constexpr size_t arity(R (*)(T...)) { return sizeof...(T); }
template <size_t I, class F> struct Nth;
template <class R, class A, class... T> struct Nth<0, R (*)(A, T...)> { using Type = A; };
template <size_t I, class R, class A, class... T>
struct Nth<I, R (*)(A, T...)> : Nth<I - 1, R (*)(T...)> {};
#define CHECK(...) if (!(__VA_ARGS__)) failed = __builtin_printf(\"false: %s\\n\", #__VA_ARGS__);
int main() { int failed = 0;
";

/// The words of an environment variable.
fn words(variable: &str) -> Vec<String> {
    std::env::var(variable).expect(variable).split_whitespace().map(String::from).collect()
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}\n{out}{err}");
    out
}

/// Claims about each constant. A shared one has the two vendors' names in the comment above it.
fn constant_claims(source: &str, vendor: Option<usize>) -> Vec<String> {
    let claim = |(comment, line): (&str, &str)| {
        let (name, rest) = line.strip_prefix("pub const ")?.split_once(':')?;
        let name = vendor.map_or(name, |vendor| comment.split('`').nth(1 + 2 * vendor).unwrap());
        Some(format!("(size_t){name} == {}", rest.split_once("= ")?.1.trim_end_matches(';')))
    };
    let claims: Vec<_> = source.lines().zip(source.lines().skip(1)).filter_map(claim).collect();
    assert_eq!(claims.len(), source.matches("pub const ").count());
    claims
}

/// Checks that each function is exported, and gives claims about its parameters.
fn function_claims(own: Vec<Declaration>, prefixes: &[&str], absent: &[&str]) -> Vec<String> {
    let listing = output_of(
        Command::new("nm").args(["-D", "--defined-only"]).args(words("VENDOR_LIBRARIES")),
    );
    let exported: Vec<_> = listing.split(|c: char| c.is_whitespace() || c == '@').collect();
    let mut claims = Vec::new();
    for Declaration { symbols, parameters } in family::declarations().into_iter().chain(own) {
        for symbol in
            symbols.iter().filter(|name| prefixes.iter().any(|start| name.starts_with(start)))
        {
            assert_eq!(
                exported.contains(symbol),
                !absent.contains(symbol),
                "is {symbol} exported?"
            );
            if absent.contains(symbol) {
                continue;
            }
            let function = format!("decltype(&{symbol})");
            claims.push(format!("sizeof(result({function}())) == 4"));
            claims.push(format!("arity({function}()) == {}", parameters.len()));
            for (index, (size, target)) in parameters.iter().enumerate() {
                let theirs = format!("Nth<{index}, {function}>::Type");
                claims.push(format!("sizeof({theirs}) == {size}"));
                claims.extend(target.map(|size| format!("sizeof(*value<{theirs}>()) == {size}")));
            }
        }
    }
    claims
}

/// The headers are preprocessed as C, since C++ sees templates under some of the same names.
fn check_claims(headers: [&str; 2], claims: &[Vec<String>]) {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("claims.cc"), folder.path().join("claims"));
    let checks: String = claims.concat().iter().map(|claim| format!("CHECK({claim})\n")).collect();
    let [driver, compiler] = headers;
    let text = format!(
        "{EVERY_VERSION}#include <{driver}>\n#include <{compiler}>\n{PRELUDE}{checks}return failed != 0; }}"
    );
    std::fs::write(&source, text).unwrap();
    let expanded = output_of(
        Command::new("gcc").args(["-E", "-x", "c"]).arg(&source).args(words("VENDOR_FLAGS")),
    );
    std::fs::write(&source, expanded).unwrap();
    output_of(
        Command::new("g++")
            .args(["-std=c++17", "-w", "-D_Bool=bool", "-D_Alignas=alignas", "-o"])
            .args([&program, &source]),
    );
    output_of(&mut Command::new(program));
}

fn check_hip<Properties>(architecture_offset: usize, absent: &[&str]) {
    let layout = vec![
        format!("sizeof(hipDeviceProp_t) == {}", size_of::<Properties>()),
        format!("alignof(hipDeviceProp_t) == {}", align_of::<Properties>()),
        format!("offsetof(hipDeviceProp_t, gcnArchName) == {architecture_offset}"),
    ];
    let functions = function_claims(rocm::declarations(), &["hip"], absent);
    let mut shared = constant_claims(FAMILY_SOURCE, Some(1));
    shared
        .retain(|claim| !(claim.contains("UserObject") && absent.contains(&"hipUserObjectCreate")));
    let claims = [layout, functions, shared, constant_claims(ROCM_SOURCE, None)];
    check_claims(["hip/hip_runtime_api.h", "hip/hiprtc.h"], &claims);
}

/// With `library` as its driver, the device is absent, and using it gives `phrases`.
fn check_absent(device: Device, variable: &str, library: &str, phrases: &[&str]) {
    isolated_with(&[(variable, library)], || {
        assert!(!device.exists());
        assert_fails(Tensor::zeros::<f32>([1], device), "RuntimeError", phrases);
        assert_eq!(Tensor::zeros::<u8>([1], Device::CPU).unwrap().to_vec::<u8>().unwrap(), [0]);
    });
}

#[test]
fn cuda_declarations_match() {
    use cuda::{LaunchAttribute as Attribute, LaunchConfig as Config};
    let layout = [
        ("sizeof(CUlaunchAttribute)", size_of::<Attribute>()),
        ("alignof(CUlaunchAttribute)", align_of::<Attribute>()),
        ("offsetof(CUlaunchAttribute, id)", offset_of!(Attribute, id)),
        ("offsetof(CUlaunchAttribute, value)", offset_of!(Attribute, value)),
        ("sizeof(CUlaunchConfig)", size_of::<Config>()),
        ("offsetof(CUlaunchConfig, gridDimX)", offset_of!(Config, grid)),
        ("offsetof(CUlaunchConfig, blockDimX)", offset_of!(Config, block)),
        ("offsetof(CUlaunchConfig, sharedMemBytes)", offset_of!(Config, shared_memory)),
        ("offsetof(CUlaunchConfig, hStream)", offset_of!(Config, stream)),
        ("offsetof(CUlaunchConfig, attrs)", offset_of!(Config, attributes)),
        ("offsetof(CUlaunchConfig, numAttrs)", offset_of!(Config, attribute_count)),
    ];
    let claims = [
        layout.iter().map(|(theirs, ours)| format!("{theirs} == {ours}")).collect(),
        function_claims(cuda::declarations(), &["cu", "nvrtc"], &[]),
        constant_claims(FAMILY_SOURCE, Some(0)),
        constant_claims(CUDA_SOURCE, None),
    ];
    check_claims(["cuda.h", "nvrtc.h"], &claims);
}

#[test]
fn cuda_stub_binds_and_says_what_it_is() {
    let phrases = ["cuda:0", "cuInit failed with CUDA_ERROR_STUB_LIBRARY"];
    check_absent(Device::cuda(0), "PACKRT_CUDA_LIBRARY", &words("VENDOR_LIBRARIES")[0], &phrases);
}

#[test]
fn cuda_is_absent_without_its_driver() {
    let phrases = ["cuda:0", "cannot load the CUDA driver", "/missing/libcuda.so.1"];
    check_absent(Device::cuda(0), "PACKRT_CUDA_LIBRARY", "/missing/libcuda.so.1", &phrases);
}

#[test]
fn cuda_refuses_another_library() {
    isolated_with(&[("PACKRT_CUDA_LIBRARY", "libm.so.6")], || {
        assert_fails(Device::cuda(0).info(), "NotImplementedError", &["libm.so.6", "lacks cuInit"]);
    });
}

#[test]
fn hip_5_declarations_match() {
    let absent = [
        "hipGetDevicePropertiesR0600",
        "hipModuleLaunchCooperativeKernel",
        "hipUserObjectCreate",
        "hipGraphRetainUserObject",
    ];
    check_hip::<rocm::Properties5>(offset_of!(rocm::Properties5, architecture), &absent);
}

#[test]
fn recent_hip_declarations_match() {
    check_hip::<rocm::Properties6>(offset_of!(rocm::Properties6, architecture), &[]);
}

#[test]
fn hip_5_binds_and_reports_no_device() {
    // The machine's own GPUs, if it has any, are hidden.
    isolated_with(&[("ROCR_VISIBLE_DEVICES", "-1"), ("HIP_VISIBLE_DEVICES", "-1")], || {
        let phrases = ["rocm:0", "HIP found no usable device", "failed with hipError"];
        assert_fails(Tensor::zeros::<f32>([1], Device::rocm(0)), "RuntimeError", &phrases);
    });
}

#[test]
fn hip_5_is_absent_without_its_library() {
    let phrases = ["rocm:0", "cannot load the HIP runtime", "/missing/libamdhip64.so"];
    check_absent(Device::rocm(0), "PACKRT_HIP_LIBRARY", "/missing/libamdhip64.so", &phrases);
}
