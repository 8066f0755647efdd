//! The ARG syntax of `run` and `bench`.

use std::ffi::OsStr;
use std::path::PathBuf;

use packrt::{DataType, Result, Value};

use crate::invalid;

pub enum Argument {
    Scalar(Value),
    /// A `.npy` file, and the type to take its bits as.
    Input(PathBuf, Option<DataType>),
    Output(DataType, Vec<usize>),
    /// An `.npz` file, and the one array of it that is wanted.
    Archive(PathBuf, Option<String>),
    /// The weights as one tuple, and their order if it is given.
    Weights(Option<Vec<String>>),
}

impl Argument {
    pub fn parse(argument: &OsStr) -> Result<Self> {
        let is_npz = |path: &str| path.to_ascii_lowercase().ends_with(".npz");
        let text = match argument.to_str() {
            _ if is_npz(&argument.to_string_lossy()) => {
                return Ok(Self::Archive(argument.into(), None));
            }
            Some(text) => text,
            None => return Ok(Self::Input(argument.into(), None)),
        };
        let word = text.trim_start();
        let is_pipe = |path: &str| {
            path == "/dev/stdin"
                || path.strip_prefix("/dev/fd/").is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let is_npy = |path: &str| path.to_ascii_lowercase().ends_with(".npy") || is_pipe(path);
        Ok(if is_npy(text) {
            Self::Input(text.into(), None)
        } else if let Some((path, dtype)) = text.rsplit_once(':').filter(|(path, _)| is_npy(path)) {
            Self::Input(path.into(), Some(dtype.parse()?))
        } else if let Some(at) = text.to_ascii_lowercase().rfind(".npz:") {
            Self::Archive(text[..at + 4].into(), Some(text[at + 5..].into()))
        } else if let Some(description) = text.strip_prefix("out:") {
            Self::output(description)?
        } else if word == "params" {
            Self::Weights(None)
        } else if let Some(names) = word.strip_prefix("params:") {
            let names = names.split([',', '\n']).map(str::trim).filter(|name| !name.is_empty());
            Self::Weights(Some(names.map(str::to_owned).collect()))
        } else if let Ok(flag) = word.parse::<bool>() {
            Self::Scalar(Value::new(flag)?)
        } else if let Ok(integer) = word.parse::<i128>() {
            let Ok(integer) = i64::try_from(integer) else {
                return invalid("expected an integer of at most 64 bits");
            };
            Self::Scalar(Value::new(integer)?)
        } else if let Ok(float) = word.parse::<f64>() {
            Self::Scalar(Value::new(float)?)
        } else {
            return invalid(
                "expected FILE.npy, FILE.npy:DTYPE, FILE.npz, FILE.npz:NAME, a number, true, false, \
                 out:DTYPE:SHAPE, params or params:NAME,...",
            );
        })
    }

    fn output(description: &str) -> Result<Self> {
        let Some((dtype, shape)) = description.split_once(':') else {
            return invalid(
                "expected out:DTYPE:SHAPE, such as out:float32:3x4, or out:float32: for no axes",
            );
        };
        let extents = shape.split('x').filter(|_| !shape.is_empty()).map(str::parse).collect();
        let Ok(extents) = extents else {
            return invalid(format!("expected a shape such as 3x4, got {shape:?}"));
        };
        Ok(Self::Output(dtype.parse()?, extents))
    }
}
