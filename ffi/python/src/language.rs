//! Language models and their generations.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use packrt::{Cancellation, ErrorKind, Function, Module, Tensor};
use packrt_llm::{
    Chat, Constraint, Files, Finish, Generation, LanguageModel, Message, Options, Prompt, Sampling,
    library_in,
};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString};
use pyo3::{PyTraverseError, PyVisit};

use crate::classes::class;
use crate::device::DeviceLike;
use crate::error::{OrRaise, class_of};
use crate::{from_python, signals, warnings};

/// A language model's folder, from `packrt-compile` or MLC-LLM. It holds native code, so open only
/// what you trust. `library` names that code if the folder has none, or several. `threads` gives
/// it that many of its own, and `cache_tokens` limits the KV cache.
///
/// Threads may share one, and their generations then advance together.
#[pyclass(name = "LanguageModel", module = "packrt", frozen)]
pub struct PyLanguageModel(LanguageModel);

/// An iterator over the pieces of a reply. Dropping or closing it frees its part of the cache.
#[pyclass(name = "Generation", module = "packrt", frozen)]
pub struct PyGeneration {
    generation: Mutex<Generation<'static>>,
    /// Python's collector sees this reference. The generation has it only while it runs.
    adjust: Option<Py<PyAny>>,
    lent: Lent,
    cancellation: Cancellation,
    is_closed: AtomicBool,
}

type Lent = Arc<Mutex<Option<Function>>>;

fn lock(lent: &Lent) -> MutexGuard<'_, Option<Function>> {
    lent.lock().unwrap_or_else(PoisonError::into_inner)
}

type Optional<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A text is JSON already.
fn to_json(value: &Bound<'_, PyAny>) -> PyResult<String> {
    value
        .extract()
        .or_else(|_| value.py().import("json")?.call_method1("dumps", (value,))?.extract())
}

enum OwnedPrompt {
    Chat(Chat),
    Text(String),
    Tokens(Vec<u32>),
}

impl OwnedPrompt {
    fn new(prompt: &Bound<'_, PyAny>, is_chat: bool) -> PyResult<Self> {
        if prompt.is_instance_of::<PyString>() {
            let text: String = prompt.extract()?;
            return Ok(if is_chat {
                Self::Chat(Chat::new([Message::new("user", text)]))
            } else {
                Self::Text(text)
            });
        }
        let items = prompt.extract::<Vec<Bound<'_, PyAny>>>().ok();
        let items = items.filter(|_| prompt.extract::<&[u8]>().is_err());
        if let Some(tokens) =
            items.as_ref().and_then(|items| items.iter().map(|it| it.extract().ok()).collect())
        {
            return Ok(Self::Tokens(tokens));
        }
        let wrong = |cause: String| {
            PyTypeError::new_err(format!(
                "expected a text, a list of token ids, or a list of messages that JSON can hold, with a text as role and content, got this {}: {:.80}{cause}",
                class_of(prompt),
                prompt.to_string()
            ))
        };
        let message = |item: &Bound<'_, PyAny>| {
            let fields = PyDict::new(item.py());
            let json = item
                .cast::<PyMapping>()
                .ok()
                .and_then(|it| fields.update(it).and_then(|()| to_json(&fields)).ok());
            Message::from_json(&json.ok_or_else(|| wrong(String::new()))?)
                .map_err(|cause| wrong(format!(" ({})", cause.message())))
        };
        let messages = items
            .ok_or_else(|| wrong(String::new()))?
            .iter()
            .map(message)
            .collect::<PyResult<Vec<_>>>()?;
        Ok(Self::Chat(Chat::new(messages)))
    }

    fn with_settings(
        self,
        tools: Optional<'_, '_>,
        variables: Optional<'_, '_>,
        continues: bool,
    ) -> PyResult<Self> {
        let Self::Chat(mut chat) = self else {
            let is_plain = tools.is_none() && variables.is_none() && !continues;
            let refusal =
                "tools, variables and continue_final_message need a chat, and a chat template";
            return if is_plain { Ok(self) } else { Err(PyValueError::new_err(refusal)) };
        };
        chat.continues = continues;
        if let Some(tools) = tools {
            chat = chat.with_tools(&to_json(tools)?).or_raise(tools.py())?;
        }
        if let Some(variables) = variables {
            chat = chat.with_variables(&to_json(variables)?).or_raise(variables.py())?;
        }
        Ok(Self::Chat(chat))
    }

    fn borrow(&self) -> Prompt<'_> {
        match self {
            Self::Chat(chat) => Prompt::Conversation(chat),
            Self::Text(text) => Prompt::Text(text),
            Self::Tokens(tokens) => Prompt::Tokens(tokens),
        }
    }
}

#[pymethods]
impl PyLanguageModel {
    #[new]
    #[pyo3(
        signature = (folder, device = DeviceLike::CPU, *, library = None, threads = None, cache_tokens = None),
        text_signature = "(folder, device='cpu', *, library=None, threads=None, cache_tokens=None)"
    )]
    fn new(
        py: Python<'_>,
        folder: PathBuf,
        device: DeviceLike,
        library: Option<PathBuf>,
        threads: Option<usize>,
        cache_tokens: Option<usize>,
    ) -> PyResult<Self> {
        warnings::detached(py, || {
            let library = library.map_or_else(|| library_in(&folder), Ok)?;
            // SAFETY: the docstring has the user vouch for the folder's code.
            let module = unsafe { Module::load(library) }?;
            let mut options = Options::default();
            (options.device, options.threads, options.cache_tokens) =
                (Some(device.0), threads, cache_tokens);
            LanguageModel::with_options(&module, Files::Folder(&folder), &options).map(Self)
        })
    }

    /// The most tokens that a prompt and its reply can have together.
    #[getter]
    fn context_length(&self) -> usize {
        self.0.context_length()
    }

    /// Start a reply to a text, to a list of `{"role": ..., "content": ...}`, or to token ids.
    ///
    /// A text is a user's message, unless `raw` is set or the model has no chat template. Settings
    /// that are `None` are the model's own. `adjust_logits(tokens, logits)` gets the reply's tokens
    /// so far and a NumPy array, which it may change or replace; `-inf` rules a token out.
    /// The manual's page on language models has the other settings.
    #[pyo3(signature = (
        prompt, *, raw = false, max_tokens = None, temperature = None, top_p = None, top_k = None,
        repetition_penalty = None, seed = None, stop = None, adjust_logits = None, min_p = None,
        frequency_penalty = None, presence_penalty = None, logit_bias = None, logprobs = None,
        json_schema = None, regex = None, grammar = None, tools = None, variables = None,
        continue_final_message = false
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn generate(
        &self,
        prompt: &Bound<'_, PyAny>,
        raw: bool,
        max_tokens: Option<usize>,
        temperature: Option<f64>,
        top_p: Option<f64>,
        top_k: Option<usize>,
        repetition_penalty: Option<f64>,
        seed: Option<u64>,
        stop: Option<&Bound<'_, PyAny>>,
        adjust_logits: Option<&Bound<'_, PyAny>>,
        min_p: Option<f64>,
        frequency_penalty: Option<f64>,
        presence_penalty: Option<f64>,
        logit_bias: Option<BTreeMap<u32, f32>>,
        logprobs: Optional<'_, '_>,
        json_schema: Optional<'_, '_>,
        regex: Option<String>,
        grammar: Option<String>,
        tools: Optional<'_, '_>,
        variables: Optional<'_, '_>,
        continue_final_message: bool,
    ) -> PyResult<PyGeneration> {
        let mut sampling = Sampling::default();
        (sampling.max_tokens, sampling.seed) = (max_tokens, seed);
        (sampling.temperature, sampling.top_p, sampling.top_k) = (temperature, top_p, top_k);
        sampling.repetition_penalty = repetition_penalty;
        (sampling.frequency_penalty, sampling.presence_penalty) =
            (frequency_penalty, presence_penalty);
        (sampling.min_p, sampling.logit_bias) = (min_p, logit_bias.unwrap_or_default());
        if let Some(count) = logprobs {
            sampling.logprobs =
                count.extract().map(|flag: bool| flag.then_some(0)).or_else(|_| count.extract())?;
        }
        let schema = json_schema.map(to_json).transpose()?.map(Constraint::JsonSchema);
        let mut constraints =
            [schema, regex.map(Constraint::Regex), grammar.map(Constraint::Grammar)]
                .into_iter()
                .flatten();
        sampling.constraint = constraints.next();
        if constraints.next().is_some() {
            return Err(PyValueError::new_err(
                "generate: expected one of json_schema, regex and grammar, got several",
            ));
        }
        if let Some(stop) = stop {
            sampling.stop = stop.extract().map(|one| vec![one]).or_else(|_| stop.extract())?;
        }
        let (py, prompt) =
            (prompt.py(), OwnedPrompt::new(prompt, self.0.has_chat_template() && !raw)?);
        let prompt = prompt.with_settings(tools, variables, continue_final_message)?;
        let mut generation =
            warnings::detached(py, || self.0.generate(prompt.borrow(), &sampling))?;
        let wrap = |adjust| py.import("packrt._logits")?.call_method1("in_place", (adjust,));
        let (adjust, lent) =
            (adjust_logits.map(wrap).transpose()?.map(Bound::unbind), Lent::default());
        if adjust.is_some() {
            let lent = lent.clone();
            generation = generation.with_logits(move |tokens, logits| {
                lock(&lent).as_ref().map_or(Ok(()), |adjust| call(adjust, tokens, logits))
            });
        }
        let (cancellation, generation) = (generation.cancellation(), Mutex::new(generation));
        Ok(PyGeneration { generation, adjust, lent, cancellation, is_closed: false.into() })
    }

    /// The token ids that `generate` would start from.
    #[pyo3(signature = (prompt, *, raw = false, tools = None, variables = None, continue_final_message = false))]
    fn encode(
        &self,
        prompt: &Bound<'_, PyAny>,
        raw: bool,
        tools: Optional<'_, '_>,
        variables: Optional<'_, '_>,
        continue_final_message: bool,
    ) -> PyResult<Vec<u32>> {
        let (py, prompt) =
            (prompt.py(), OwnedPrompt::new(prompt, self.0.has_chat_template() && !raw)?);
        let prompt = prompt.with_settings(tools, variables, continue_final_message)?;
        py.detach(|| self.0.encode(prompt.borrow())).or_raise(py)
    }

    /// The text of some token ids, without the special ones.
    fn decode(&self, py: Python<'_>, tokens: Vec<u32>) -> PyResult<String> {
        self.0.decode(&tokens).or_raise(py)
    }

    /// For the project's tests: the cache's pages in use, and the work done so far.
    #[pyo3(name = "_usage")]
    fn usage(&self, py: Python<'_>) -> BTreeMap<&'static str, u64> {
        let usage = py.detach(|| self.0.usage());
        BTreeMap::from([
            ("pages", usage.pages as u64),
            ("steps", usage.steps),
            ("computed_tokens", usage.computed_tokens),
            ("reused_tokens", usage.reused_tokens),
        ])
    }
}

fn call(adjust: &Function, tokens: &[u32], logits: &mut [f32]) -> packrt::Result<()> {
    // A copy, since Python code can keep any argument.
    let copy = Tensor::from_slice(logits, [logits.len()])?;
    adjust.run((tokens.to_vec(), &copy))?;
    logits.copy_from_slice(&copy.to_vec()?);
    Ok(())
}

impl PyGeneration {
    fn idle(&self) -> PyResult<MutexGuard<'_, Generation<'static>>> {
        self.generation
            .try_lock()
            .map_err(|_| PyValueError::new_err("the generation is already running"))
    }
}

impl Drop for PyGeneration {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

#[pymethods]
impl PyGeneration {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        // `"".join` never returns to the interpreter, which would do this.
        py.check_signals()?;
        if self.is_closed.load(SeqCst) {
            return Ok(None);
        }
        let mut generation = self.idle()?;
        let running = &mut *generation;
        *lock(&self.lent) =
            self.adjust.as_ref().map(|adjust| from_python::from_callable(adjust.bind(py)));
        let piece = warnings::detached(py, || {
            match signals::interruptible(|| running.pieces().next().transpose()) {
                Err(error)
                    if error.kind() == ErrorKind::CANCELLED && self.is_closed.load(SeqCst) =>
                {
                    Ok(None)
                }
                outcome => outcome,
            }
        });
        *lock(&self.lent) = None;
        drop(generation);
        if self.is_closed.load(SeqCst) {
            self.close(py);
        }
        // Only one who reads the figures wants a last piece that has no text.
        let Some(piece) = piece?.filter(|it| !it.text.is_empty() || !it.logprobs.is_empty()) else {
            return Ok(None);
        };
        let (chosen, top): (Vec<_>, Vec<_>) =
            piece.logprobs.into_iter().map(|it| (it.chosen, it.top)).unzip();
        class!(py, "packrt._values", "Piece")?
            .call1((piece.text, piece.tokens, chosen, top))
            .map(Some)
    }

    fn __aiter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("packrt._stream")?.call_method1("pieces", (this,))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.adjust)
    }

    /// End it early. Another thread may do so while it runs, even in the middle of its prompt.
    fn close(&self, py: Python<'_>) {
        self.is_closed.store(true, SeqCst);
        self.cancellation.cancel();
        if let Ok(mut generation) = self.generation.try_lock() {
            let generation = &mut *generation;
            // The thread that has the model's lock may be waiting for the GIL, to look for Ctrl-C.
            py.detach(|| generation.close());
        }
    }

    /// The reply so far as the next message of its chat: a dictionary, with any `tool_calls` parsed.
    #[getter]
    fn message<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let message = self.idle()?.message().to_json();
        py.import("json")?.call_method1("loads", (message,))
    }

    /// The tools that the reply asks to have run, each with an `id`, and a `function` that has a
    /// `name` and `arguments`.
    #[getter]
    fn tool_calls<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.message(py)?.call_method1("get", ("tool_calls", Vec::<()>::new()))
    }

    /// How many of the chat's oldest messages were left out to make it fit the context.
    #[getter]
    fn dropped_messages(&self) -> PyResult<usize> {
        Ok(self.idle()?.dropped_messages())
    }

    /// The token ids of the prompt.
    #[getter]
    fn prompt_tokens(&self) -> PyResult<Vec<u32>> {
        Ok(self.idle()?.prompt_tokens().to_vec())
    }

    /// The token ids of the reply so far, with any that ended it.
    #[getter]
    fn tokens(&self) -> PyResult<Vec<u32>> {
        Ok(self.idle()?.tokens().to_vec())
    }

    /// Why it ended: "end", "stop", "length" or "context". Until then, `None`.
    #[getter]
    fn finish(&self) -> PyResult<Option<&'static str>> {
        Ok(self.idle()?.finish().map(Finish::name))
    }
}
