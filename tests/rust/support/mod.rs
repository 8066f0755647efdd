//! Fixtures and helpers that the test programs share.
#![allow(dead_code, reason = "each test program uses a part")]

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use packrt::{DataType, Error, Module, Result, Shape, Tensor, Value, ValueKind, bf16, f16};

pub fn fixture(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .find(|folder| folder.join("tests/fixtures").is_dir());
    root.unwrap().join("tests/fixtures").join(path)
}

pub fn try_load(path: impl AsRef<Path>) -> Result<Module> {
    // SAFETY: tests only load libraries that this project built.
    unsafe { Module::load(path) }
}

pub fn load(path: &str) -> Module {
    try_load(fixture(path)).unwrap()
}

pub fn npy(path: impl AsRef<Path>) -> Tensor {
    let file =
        std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()));
    packrt::npy::read(&mut file.as_slice(), None).unwrap()
}

pub fn floats(values: &[f32]) -> Tensor {
    Tensor::from_slice(values, [values.len()]).unwrap()
}

pub fn tuple_of(weights: &packrt::Weights) -> Value {
    Value::new(Vec::from_iter(weights.iter().map(|(_, tensor)| tensor.clone()))).unwrap()
}

fn widened(tensor: &Tensor) -> Option<Vec<f64>> {
    Some(match tensor.dtype() {
        DataType::F16 => tensor.to_vec::<f16>().unwrap().into_iter().map(f64::from).collect(),
        DataType::BF16 => tensor.to_vec::<bf16>().unwrap().into_iter().map(f64::from).collect(),
        DataType::F32 => tensor.to_vec::<f32>().unwrap().into_iter().map(f64::from).collect(),
        DataType::F64 => tensor.to_vec().unwrap(),
        _ => return None,
    })
}

/// Floats may differ by `tolerance`, relative to one or to their size; anything else must be equal.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64, label: &str) {
    assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{label}");
    let Some((actual, expected)) = widened(actual).zip(widened(expected)) else {
        return assert_eq!(actual.to_bytes().unwrap(), expected.to_bytes().unwrap(), "{label}");
    };
    for (index, (got, want)) in actual.into_iter().zip(expected).enumerate() {
        let close = got == want
            || want.is_finite() && (got - want).abs() <= tolerance * want.abs().max(1.0);
        assert!(
            close || got.is_nan() && want.is_nan(),
            "{label}: element {index} is {got}, not {want}"
        );
    }
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: &str, phrases: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("expected a {kind}, but it succeeded") };
    assert_eq!(error.kind().name(), kind, "{error}");
    for phrase in phrases {
        assert!(error.message().contains(phrase), "expected {phrase:?} in: {error}");
    }
    error
}

/// A result's leaves as the exporters record them: a shape is one scalar for each extent.
pub fn leaves(value: &Value) -> Vec<Tensor> {
    fn scalar<T: packrt::Element>(value: T) -> Tensor {
        Tensor::from_slice(&[value], []).unwrap()
    }
    match value.kind() {
        ValueKind::None => vec![],
        ValueKind::Int => vec![scalar(value.get::<i64>().unwrap())],
        ValueKind::Float => vec![scalar(value.get::<f64>().unwrap())],
        ValueKind::Bool => vec![scalar(value.get::<bool>().unwrap())],
        ValueKind::Shape => {
            value.get::<Shape>().unwrap().iter().map(|extent| scalar(*extent as i64)).collect()
        }
        ValueKind::Tuple => value.get::<&[Value]>().unwrap().iter().flat_map(leaves).collect(),
        _ => vec![value.get().unwrap()],
    }
}

/// One call that an exporter recorded on TVM's own runtime.
pub struct Case {
    pub label: String,
    pub function: String,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Tensor>,
}

/// The cases in a folder. `weights` stands in for the input `<params>`.
pub fn cases(folder: &Path, weights: &Value) -> Vec<Case> {
    let value = |json: &serde_json::Value| match json {
        serde_json::Value::Object(entry) => {
            let tensor = npy(folder.join(entry["file"].as_str().unwrap()));
            tensor
                .view(tensor.shape(), entry["dtype"].as_str().unwrap().parse().unwrap(), 0)
                .unwrap()
                .into()
        }
        serde_json::Value::String(_) => weights.clone(),
        serde_json::Value::Bool(flag) => Value::new(flag).unwrap(),
        number => number.as_i64().map_or_else(|| Value::new(number.as_f64()), Value::new).unwrap(),
    };
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut cases: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|ending| ending == "json"))
        .map(|path| {
            let json: serde_json::Value =
                serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
            let values =
                |key: &str| json[key].as_array().unwrap().iter().map(value).collect::<Vec<_>>();
            Case {
                label: path.display().to_string(),
                function: json["function"].as_str().unwrap().into(),
                inputs: values("inputs"),
                outputs: values("outputs").iter().map(|output| output.get().unwrap()).collect(),
            }
        })
        .collect();
    assert!(!cases.is_empty(), "no cases in {}", folder.display());
    cases.sort_by(|a, b| a.label.cmp(&b.label));
    cases
}

impl Case {
    pub fn check(&self, results: &[Tensor], tolerance: f64) {
        assert_eq!(results.len(), self.outputs.len(), "{}", self.label);
        results
            .iter()
            .zip(&self.outputs)
            .for_each(|(got, want)| assert_close(got, want, tolerance, &self.label));
    }

    pub fn check_model(&self, model: &packrt::Model, tolerance: f64) {
        let result = model
            .call(&self.function, self.inputs.as_slice())
            .unwrap_or_else(|error| panic!("{}: {error}", self.label));
        self.check(&leaves(&result), tolerance);
    }

    /// A kernel takes its outputs after its inputs, and returns a scalar.
    pub fn check_kernel(&self, module: &Module) {
        let written = self.outputs.iter().filter(|output| !output.shape().is_empty());
        let mut results: Vec<_> = written
            .map(|like| Tensor::zeros_of(like.shape(), like.dtype(), like.device()).unwrap())
            .collect();
        let args: Vec<_> =
            self.inputs.iter().cloned().chain(results.iter().cloned().map(Value::from)).collect();
        let returned =
            module.function(&self.function).and_then(|kernel| kernel.call(args.as_slice()));
        results.extend(leaves(&returned.unwrap_or_else(|error| panic!("{}: {error}", self.label))));
        self.check(&results, 1e-5);
    }
}

/// Runs the calling test alone in a new process, for tests of process-wide state, exits and hangs.
///
/// Returns what the child printed, in the parent only.
#[track_caller]
pub fn isolated_with(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    const MARKER: &str = "PACKRT_TEST_CHILD";
    const LIMIT: Duration = Duration::from_secs(240);
    if std::env::var_os(MARKER).is_some() {
        body();
        return None;
    }
    let (name, log) = (
        std::thread::current().name().unwrap().to_owned(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    // An emulator has to start the child too.
    let runner = std::env::var("PACKRT_TEST_RUNNER").unwrap_or_default();
    let own = std::env::current_exe().unwrap();
    let mut words = runner.split_whitespace().map(Path::new).chain([own.as_path()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args([&name, "--exact", "--nocapture"]);
    command
        .env(MARKER, "1")
        .env_remove("TVM_NUM_THREADS")
        .env_remove("OMP_NUM_THREADS")
        .envs(variables.iter().copied());
    let output = || Stdio::from(log.as_file().try_clone().unwrap());
    let (mut child, start) =
        (command.stdout(output()).stderr(output()).spawn().unwrap(), Instant::now());
    while child.try_wait().unwrap().is_none() && start.elapsed() < LIMIT {
        std::thread::sleep(Duration::from_millis(5));
    }
    let _ = child.kill();
    let (status, printed) = (child.wait().unwrap(), std::fs::read_to_string(log.path()).unwrap());
    assert!(
        status.success() && printed.contains("1 passed"),
        "the child ended with {status}:\n{printed}"
    );
    Some(printed)
}

#[track_caller]
pub fn isolated(body: impl FnOnce()) {
    isolated_with(&[], body);
}

/// Builds a shared library from C source.
pub fn compile_c(source: &str, output: &Path, flags: &[&str]) {
    let file = output.with_extension("c");
    std::fs::write(&file, source).unwrap();
    let compiler = std::env::var("CC").unwrap_or("cc".into());
    let status = Command::new(compiler)
        .args(["-shared", "-fPIC", "-O1", "-o"])
        .arg(output)
        .arg(file)
        .args(flags)
        .status();
    assert!(status.expect("a C compiler").success());
}

/// Loads a tvm-ffi library that holds nothing but this module tree.
pub fn library_with_blob(blob: &[u8]) -> Result<Module> {
    let folder = tempfile::tempdir().unwrap();
    let bytes: Vec<_> = blob.len().to_le_bytes().iter().chain(blob).map(u8::to_string).collect();
    let source = format!("const unsigned char __tvm_ffi__library_bin[] = {{{}}};", bytes.join(","));
    compile_c(&source, &folder.path().join("blob.so"), &[]);
    try_load(folder.path().join("blob.so"))
}

/// A copy of `tensor` that starts at 16 modulo 64, as NumPy's large arrays do.
pub fn unaligned(tensor: &Tensor) -> Tensor {
    let padded = Tensor::from_slice(
        &[vec![0; 16], tensor.to_bytes().unwrap()].concat(),
        [16 + tensor.byte_len()],
    );
    padded.unwrap().view(tensor.shape(), tensor.dtype(), 16).unwrap()
}

/// A size from `/proc/self/status`.
pub fn status_bytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// A layout's element positions, computed the slow way.
pub fn positions(shape: &[usize], strides: &[isize], first: isize) -> Vec<isize> {
    shape.iter().zip(strides).fold(vec![first], |starts, (&extent, &stride)| {
        starts
            .into_iter()
            .flat_map(|start| (0..extent as isize).map(move |index| start + index * stride))
            .collect()
    })
}
