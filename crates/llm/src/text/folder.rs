//! A model's folder, in MLC-LLM's layout.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use packrt::{Error, Result, Weights};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::checks::{ensure, error};

const CONFIG: &str = "mlc-chat-config.json";

/// Where a model's weights, tokenizer and settings are.
#[derive(Clone, Copy)]
pub enum Files<'a> {
    /// In a folder from `packrt-compile` or MLC-LLM.
    Folder(&'a Path),
    /// The names and contents of such a folder's files. The library need not be among them.
    InMemory(&'a [(&'a str, &'a [u8])]),
}

impl std::fmt::Debug for Files<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(path) => path.fmt(f),
            Self::InMemory(files) => f.debug_list().entries(files.iter().map(|it| it.0)).finish(),
        }
    }
}

/// The compiled library in a model's folder.
///
/// # Errors
/// If the folder has none, or several.
pub fn library_in(folder: impl AsRef<Path>) -> Result<PathBuf> {
    let folder = Folder::open(Files::Folder(folder.as_ref()))?;
    let is_library = |path: &&PathBuf| {
        let ending = path.extension().unwrap_or_default();
        ["so", "dylib", "dll"].iter().any(|known| ending.eq_ignore_ascii_case(known))
    };
    let libraries: Vec<_> = folder.files.iter().filter(is_library).collect();
    ensure!(
        libraries.len() == 1,
        VALUE,
        "expected one compiled library in {}, got {libraries:?}; name the one to use",
        folder.path.display()
    );
    Ok(libraries[0].clone())
}

pub(super) struct Folder<'a> {
    path: PathBuf,
    files: Vec<PathBuf>,
    in_memory: Option<&'a [(&'a str, &'a [u8])]>,
}

impl<'a> Folder<'a> {
    pub(super) fn open(given: Files<'a>) -> Result<Self> {
        let folder = match given {
            Files::Folder(path) => Self::on_disk(path)?,
            Files::InMemory(all) => {
                let files = all.iter().map(|(name, _)| name.into()).collect();
                Self { path: "the list of files".into(), files, in_memory: Some(all) }
            }
        };
        ensure!(
            folder.find(CONFIG)?.is_some(),
            VALUE,
            "expected a compiled language model, but {} has no {CONFIG}; packrt-compile makes one",
            folder.path.display()
        );
        Ok(folder)
    }

    /// One of its files stands for the folder.
    fn on_disk(given: &Path) -> Result<Self> {
        let path = match given.parent().filter(|_| given.is_file()) {
            Some(parent) if parent.as_os_str().is_empty() => Path::new("."),
            Some(parent) => parent,
            None => given,
        };
        let list = || -> std::io::Result<_> {
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect()
        };
        let mut files: Vec<PathBuf> = list().map_err(|cause| at(path, cause))?;
        let is_hidden =
            |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
        files.retain(|file| file.is_file() && !is_hidden(file));
        files.sort();
        Ok(Self { path: path.to_owned(), files, in_memory: None })
    }

    pub(super) fn weights(&self) -> Result<Weights> {
        self.in_memory.map_or_else(|| Weights::load(&self.path), Weights::from_files)
    }

    fn find(&self, name: &str) -> Result<Option<&PathBuf>> {
        let is_alike =
            |file: &&PathBuf| file.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name));
        let alike: Vec<_> = self.files.iter().filter(is_alike).collect();
        let exact = alike.iter().find(|file| file.ends_with(name));
        ensure!(exact.is_some() || alike.len() < 2, VALUE, "{name} could be any of {alike:?}");
        Ok(exact.or(alike.first()).copied())
    }

    /// What `parse` makes of a file, if it is there.
    pub(super) fn read<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(path) = self.find(name)? else { return Ok(None) };
        let bytes = match self
            .in_memory
            .into_iter()
            .flatten()
            .find(|(name, _)| path.as_os_str() == *name)
        {
            Some((_, bytes)) => Cow::from(*bytes),
            None => fs::read(path).map_err(|cause| at(path, cause))?.into(),
        };
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_damaged, VALUE, "expected text in UTF-8 in {}", path.display());
        ensure!(
            !text.starts_with("version https://git-lfs"),
            VALUE,
            "{} is a Git LFS pointer; run `git lfs pull` to get the file",
            path.display()
        );
        parse(&text).map(Some).map_err(|cause| cause.context(path.display()))
    }

    pub(super) fn require<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<T> {
        let missing = || error!(VALUE, "expected {name} in {}", self.path.display());
        self.read(name, parse)?.ok_or_else(missing)
    }

    pub(super) fn config(&self) -> Result<Config> {
        let config: Config = self.require(CONFIG, |text| {
            let version = json::<Versioned>(text)?.version;
            let is_known = version.starts_with("0.1.");
            ensure!(
                is_known,
                UNSUPPORTED,
                "expected version 0.1, got {version}; use a newer packrt"
            );
            json(text)
        })?;
        for name in config.packrt.files.keys() {
            ensure!(
                self.find(name)?.is_some(),
                VALUE,
                "{} has lost its {name}; put that back, or compile the model again",
                self.path.display()
            );
        }
        Ok(config)
    }
}

fn at(path: &Path, cause: std::io::Error) -> Error {
    Error::from(cause).context(path.display())
}

pub(super) fn json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| error!(VALUE, "{cause}"))
}

#[derive(Deserialize)]
struct Versioned {
    version: String,
}

#[derive(Deserialize)]
pub(super) struct Config {
    pub(super) vocab_size: usize,
    /// This and the next are -1 if there is none.
    pub(super) context_window_size: i64,
    pub(super) sliding_window_size: i64,
    pub(super) attention_sink_size: i64,
    pub(super) prefill_chunk_size: usize,
    /// Without it, tokens are sampled, as in MLC.
    pub(super) do_sample: Option<bool>,
    pub(super) temperature: Option<f64>,
    pub(super) top_p: Option<f64>,
    /// Below 1, it is off.
    pub(super) top_k: Option<i64>,
    pub(super) min_p: Option<f64>,
    pub(super) repetition_penalty: Option<f64>,
    pub(super) bos_token_id: Option<i64>,
    pub(super) conv_template: Conversation,
    #[serde(default)]
    packrt: Written,
}

/// What `packrt-compile` put into the folder.
#[derive(Default, Deserialize)]
struct Written {
    #[serde(default)]
    files: BTreeMap<String, IgnoredAny>,
}

/// MLC's own description of a chat format.
#[derive(Deserialize)]
pub(super) struct Conversation {
    #[serde(default)]
    pub(super) stop_token_ids: Vec<i64>,
    #[serde(default)]
    pub(super) stop_str: Vec<String>,
    pub(super) system_prefix_token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    pub(super) format: serde_json::Value,
}
