//! The `packrt` command, run as a user runs it.
#![cfg(any(all(target_os = "linux", target_arch = "x86_64"), wine))]

#[path = "../../tests/rust/support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::process::Command;

use packrt::{Tensor, Weights};
use support::{assert_close, fixture, floats, npy};

/// Runs in the fixtures' folder, and gives the exit status and everything printed.
fn packrt(words: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_packrt"))
        .current_dir(fixture(""))
        .args(words.split_whitespace())
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[track_caller]
fn expect(words: &str, status: i32, phrases: &[&str]) {
    let (found, printed) = packrt(words);
    assert!(
        found == status && phrases.iter().all(|phrase| printed.contains(phrase)),
        "{words}: status {found}\n{printed}"
    );
}

fn results(words: &str) -> Vec<Tensor> {
    let folder = tempfile::tempdir().unwrap();
    expect(&format!("run {words} --out {}/new", folder.path().display()), 0, &["0: "]);
    (0..)
        .map(|index| folder.path().join(format!("new/{index}.npy")))
        .take_while(|path| path.exists())
        .map(npy)
        .collect()
}

fn expect_results(words: &str, expected: &[&str]) {
    let results = results(words);
    assert_eq!(results.len(), expected.len());
    results
        .iter()
        .zip(expected)
        .for_each(|(result, name)| assert_close(result, &npy(fixture(name)), 1e-6, name));
}

#[test]
fn kernels_take_files_outputs_and_scalars() {
    let case = "modern/cases/kernels/add_bf16";
    let inputs = format!("{case}.in0.npy:bfloat16 {case}.in1.npy:bfloat16");
    expect_results(
        &format!("modern/kernels.so --function add_bf16 {inputs} out:bfloat16:37"),
        &[&format!("{case}.out0.npy")],
    );
    assert_eq!(
        results("modern/kernels.so --function scale_int -4 -3")[0].to_vec::<i64>().unwrap(),
        [12]
    );
    assert_eq!(
        results("modern/kernels.so -5e-1 true --function halve_if")[0].to_vec::<f64>().unwrap(),
        [-0.25]
    );
    assert_eq!(
        results("modern/kernels.so --function is_even 2")[0].to_vec::<bool>().unwrap(),
        [true]
    );
}

#[test]
fn results_are_flattened_after_the_outputs() {
    let results = results("modern/control.so --function flat_and_shape out:float32:2x3");
    let printed: Vec<_> =
        results.iter().map(|tensor| format!("{}{:?}", tensor.dtype(), tensor.shape())).collect();
    assert_eq!(printed, ["float32[2, 3]", "float32[6]", "int64[2]", "int64[]"]);
    expect(
        "run modern/control.so --function factorial out:int64:",
        0,
        &["0: int64[] 0", "1: int64[] 1"],
    );
}

#[test]
fn models_of_both_generations_take_their_weights() {
    let case = "modern/cases/mlp_params/batch3";
    expect_results(
        &format!("modern/mlp_params.so --params modern/mlp_params.params {case}.in0.npy params"),
        &[&format!("{case}.out0.npy")],
    );
    for library in [
        "classic/mlp_factory.so",
        "classic/mlp.so --graph classic/mlp.graph.json --params classic/mlp.params",
    ] {
        expect_results(
            &format!("{library} classic/data/mlp.data.npy"),
            &["classic/data/mlp.out0.npy", "classic/data/mlp.out1.npy"],
        );
    }
}

#[test]
fn the_order_of_weights_is_the_models_or_the_users_or_else_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let (x, file) = (folder.path().join("x.npy"), folder.path().join("w.safetensors"));
    packrt::npy::write(&floats(&[1.0; 2]), &mut File::create(&x).unwrap()).unwrap();
    let names = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"];
    let values = [2.0, 3.0, 5.0, 7.0].map(|value| floats(&[value; 2]));
    names.into_iter().zip(values).collect::<Weights>().save(&file).unwrap();
    let run = |library: &str, last: &str| {
        packrt(&format!(
            "run modern/{library}.so --params {} {} {last}",
            file.display(),
            x.display()
        ))
    };
    let right = (0, "0: float32[2] [32.0, 32.0]\n".to_owned());
    assert_eq!(run("weights_by_name", ""), right);
    assert_eq!(run("weights_listed", "params"), right);
    assert_eq!(run("weights_as_tuple", &format!("params:{}", names.join(","))), right);
    for last in ["params", ""] {
        let (status, printed) = run("weights_as_tuple", last);
        assert!(status == 1 && printed.contains("params:NAME"), "{printed}");
    }
    let (status, printed) = run("weights_as_tuple", "params:fc9");
    assert!(status == 1 && printed.contains("`fc9`"), "{printed}");
}

#[test]
#[cfg(unix)]
fn out_holds_the_results_of_one_run() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().display();
    let listing = || {
        let entries = std::fs::read_dir(folder.path()).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.file_name(), std::fs::read(entry.path()).unwrap())).collect()
    };
    let flatten =
        format!("run modern/control.so --function flat_and_shape --out {out} out:float32:");
    std::fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    expect(&format!("{flatten}2x3"), 0, &["3: "]);
    let before: BTreeMap<_, _> = listing();

    // The limit leaves room for the library's private copy, and none for the first result.
    let mut limited = Command::new("prlimit");
    limited.current_dir(fixture("")).args(["--fsize=1000000", env!("CARGO_BIN_EXE_packrt")]);
    let failed = limited.args(format!("{flatten}1000x1000").split(' ')).output().unwrap();
    assert!(String::from_utf8_lossy(&failed.stderr).contains("0.npy"), "{failed:?}");
    assert!(failed.status.code() == Some(1) && listing() == before);

    let add = format!("run modern/kernels.so --function add_f32 --out {out}");
    let input = folder.path().join("1.npy");
    let from_itself = format!("{add} {0} {0} out:float32:6", input.display());
    expect(&from_itself, 1, &["all 4 numbered files", "1.npy"]);
    assert!(listing() == before);

    expect(&format!("run modern/kernels.so --function is_even 2 --out {out}"), 0, &[]);
    assert!(listing().keys().eq(["0.npy", "notes.txt"]));

    std::fs::write(&input, "version https://git-lfs.github.com/spec/v1\n".repeat(3)).unwrap();
    expect(&from_itself, 1, &["git lfs pull"]);
}

#[test]
#[cfg(unix)]
fn an_argument_and_a_result_are_each_in_memory_once() {
    const BYTES: usize = 64 << 20;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let header = format!("'descr': '<f4', 'fortran_order': False, 'shape': ({}, 4)", BYTES / 16);
    write_npy(&path, 1, &header, &vec![1; BYTES]);
    let mut limited = Command::new("prlimit");
    limited.arg(format!("--data={}", BYTES * 5 / 2)).arg(env!("CARGO_BIN_EXE_packrt"));
    limited.arg("run").arg(fixture("modern/control.so")).args(["--function", "flat_and_shape"]);
    let output = limited.arg(&path).arg("--out").arg(folder.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(npy(folder.path().join("0.npy")).byte_len(), BYTES);
}

#[cfg(not(feature = "redis"))]
#[test]
fn a_server_in_a_build_without_its_client_is_a_warning() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_packrt"));
    command.env("PACKRT_CACHE_DIR", "").env("PACKRT_CACHE_REDIS", "redis://127.0.0.1:1");
    let printed = String::from_utf8(command.arg("cache").output().unwrap().stderr).unwrap();
    assert!(
        printed.contains("PACKRT_CACHE_REDIS") && printed.contains("feature `redis`"),
        "{printed}"
    );
}

fn write_npy(path: &Path, version: u8, header: &str, data: &[u8]) {
    let header = format!("{{{header}, }}\n");
    let length = &header.len().to_le_bytes()[..if version == 1 { 2 } else { 4 }];
    std::fs::write(
        path,
        [b"\x93NUMPY", &[version, 0][..], length, header.as_bytes(), data].concat(),
    )
    .unwrap();
}

#[test]
fn every_form_of_npy_gives_the_same_result() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let call = format!("modern/control.so --function flat_and_shape {}", path.display());
    for (version, order, fortran) in
        [(1, '<', "False"), (1, '>', "True"), (2, '<', "True"), (3, '>', "False")]
    {
        let values: [f32; 6] =
            if fortran == "True" { [1., 4., 2., 5., 3., 6.] } else { [1., 2., 3., 4., 5., 6.] };
        let data =
            values.map(if order == '<' { f32::to_le_bytes } else { f32::to_be_bytes }).concat();
        write_npy(
            &path,
            version,
            &format!("'descr': '{order}f4', 'fortran_order': {fortran}, 'shape': (2, 3)"),
            &data,
        );
        assert_eq!(results(&call)[0].to_vec::<f32>().unwrap(), [1., 2., 3., 4., 5., 6.]);
    }
    for (header, phrase) in [
        ("'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)", "24 bytes"),
        ("'descr': '<f4', 'fortran_order': False, 'shape': (4294967296, 4294967296)", "x.npy"),
        ("'descr': '<U1', 'fortran_order': False, 'shape': (1,)", "numbers"),
        ("'descr': '<f4'", "x.npy"),
    ] {
        write_npy(&path, 1, header, &[0; 4]);
        expect(&format!("run {call}"), 1, &[phrase]);
    }
}

#[test]
fn a_missing_global_function_is_named() {
    let mut library = std::fs::read(fixture("modern/needs_kv_cache.so")).unwrap();
    for at in 0..library.len() {
        if library[at..].starts_with(b"kv_cache_view") {
            library[at..][..13].copy_from_slice(b"kv_cache_void");
        }
    }
    let file = tempfile::NamedTempFile::with_suffix(".so").unwrap();
    std::fs::write(&file, library).unwrap();
    let path = file.path().display();
    expect(&format!("run {path}"), 1, &["attention_kv_cache_void"]);
    expect(&format!("inspect {path}"), 0, &["attention_kv_cache_void (missing)"]);
}

#[test]
fn failures_name_their_cause_and_exit_with_1() {
    for (words, phrase) in [
        ("run classic/mlp.graph.json", "text file"),
        ("run modern/kernels_aarch64.so", "aarch64"),
        ("run modern/kernels.so", "no function `main`"),
        ("run modern/mlp.so absent.npy", "absent.npy"),
        ("run modern/mlp.so seven", "seven"),
        ("run modern/mlp.so out:float32:2y3", "2y3"),
        ("run modern/mlp.so params", "--params"),
        ("run modern/mlp.so classic/data/mlp.data.npy:int8", "int8"),
        ("run modern/mlp.so --device hexagon:0", "hexagon"),
        ("run modern/kernels.so --function check_positive out:float32:8", "not positive"),
        ("run modern/mlp.so --params modern/mlp_params.params", "unused"),
        ("run --bogus", "--bogus"),
    ] {
        expect(words, 1, &[phrase]);
    }
}

#[test]
fn bench_reports_figures_and_the_time_in_each_kernel() {
    let (status, printed) =
        packrt("bench modern/mlp.so out:float32:4x16 --runs 20 --json --profile");
    let report: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let figure = |name: &str| report[name].as_f64().unwrap();
    assert!(
        status == 0
            && figure("runs") == 20.0
            && figure("load_ms") > 0.0
            && figure("peak_memory_bytes") > 0.0
    );
    assert!(figure("min_ms") <= figure("median_ms") && figure("median_ms") <= figure("p99_ms"));
    let softmax =
        report["kernels"].as_array().unwrap().iter().find(|kernel| kernel["name"] == "softmax");
    assert_eq!(softmax.unwrap()["calls"], 1.0);
    expect(
        "bench classic/mlp_factory.so classic/data/mlp.data.npy --runs 2 --profile",
        0,
        &["median", "peak memory", "fused_nn_softmax"],
    );
}

#[test]
fn inspect_and_devices_describe_what_there_is() {
    expect(
        "inspect modern/mlp.so",
        0,
        &[
            "module relax.VMExecutable",
            "  module library",
            "softmax",
            "main(x)",
            "vm.builtin.match_shape",
        ],
    );
    expect("inspect modern/needs_kv_cache.so", 0, &["attention_kv_cache_view\n"]);
    expect("inspect classic/mlp_factory.so", 0, &["main(data: float32[2, 8, 8])"]);
    expect("devices", 0, &["cpu", "threads"]);
}

#[test]
fn the_transcript_in_the_manual_is_what_it_prints() {
    let manual = std::fs::read_to_string(fixture("../../docs/command.md")).unwrap();
    let (_, transcript) = manual.split_once("```console\n$ packrt ").unwrap();
    for step in transcript.split_once("```").unwrap().0.split("$ packrt ") {
        let (words, printed) = step.split_once('\n').unwrap();
        assert_eq!(packrt(&words.replace("tests/fixtures/", "")), (0, printed.to_owned()));
    }
}

#[test]
#[cfg(unix)]
fn an_array_may_come_from_standard_input() {
    let array = File::open(fixture("classic/data/mlp.data.npy")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_packrt"));
    command.current_dir(fixture("")).args(["run", "classic/mlp_factory.so", "/dev/stdin"]);
    let printed = String::from_utf8(command.stdin(array).output().unwrap().stdout).unwrap();
    assert_eq!((0, printed), packrt("run classic/mlp_factory.so classic/data/mlp.data.npy"));
}

#[test]
fn endless_files_and_lying_headers_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let nested = [&b"\x93NUMPY\x01\0\x64\0"[..], &[b'['; 50], &[b']'; 50]].concat();
    for (content, phrase) in
        [(&nested[..], "damaged header"), (b"\x93NUMPY\x02\0\xff\xff\xff\xff{", "at most 65536")]
    {
        std::fs::write(&path, content).unwrap();
        expect(&format!("run modern/mlp.so {}", path.display()), 1, &[phrase]);
    }
    expect("run classic/mlp.so --graph /dev/zero", 1, &["bytes of JSON"]);
}

#[test]
fn a_described_model_takes_names_and_bench_makes_its_inputs_up() {
    let folder = tempfile::tempdir().unwrap();
    let save = |name: &str, tensor: Tensor| {
        let path = folder.path().join(name);
        packrt::npy::write(&tensor, &mut File::create(&path).unwrap()).unwrap();
        path.display().to_string()
    };
    let (ids, two) = (
        save("a=b.npy", Tensor::from_slice(&[3i64], [1, 1]).unwrap()),
        save("two.npy", floats(&[2.0])),
    );
    let run = "run modern/described.so";
    for inputs in [
        format!("weights={two} input.1={ids}"),
        format!("weights={two} {ids}"),
        format!("{ids} {two}"),
    ] {
        expect(&format!("{run} {inputs}"), 0, &["1 total: float32[] 66"]);
    }
    expect(&format!("{run} ids={ids} weights={two}"), 1, &["\"input.1\"", "got `ids`"]);
    expect(&format!("{run} weights={two}"), 1, &["`input.1` is missing"]);
    expect(&format!("{run} --function rows_4 {two} {two} 400"), 1, &["`rows_4`"]);
    expect(&format!("{run} weights={two} weights={two}"), 1, &["given twice"]);
    expect(
        "inspect modern/described.so",
        0,
        &["main(input.1: int64[batch, length=1:8], weights: float32[batch]) -> rows: "],
    );
    expect(
        "bench modern/described.so --runs 1 --shape batch=3",
        0,
        &["input.1: int64[3, 8]", "weights: float32[3]", "median"],
    );
    expect("bench modern/described.so --shape width=3", 1, &["got `width`"]);
}
