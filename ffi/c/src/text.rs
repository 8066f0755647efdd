//! Generating text.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{self, NonNull};

use packrt::{Module, Result};
use packrt_llm::{Files, LanguageModel, Message, Options, Prompt, Sampling, library_in};

use crate::model::PackrtOptions;
use crate::status::{PackrtStatus, bad_input, c_text, items, need, report, text, within};

/// A language model with its tokenizer. Threads may share one, and their replies then advance together.
#[derive(Debug)]
pub struct PackrtLanguageModel(LanguageModel);

/// One turn of a conversation.
#[derive(Debug)]
#[repr(C)]
pub struct PackrtMessage {
    /// "system", "user" or "assistant". One message with NULL here is a plain text to continue.
    pub role: *const c_char,
    /// In UTF-8.
    pub content: *const c_char,
}

/// Gets each piece of a reply, in whole UTF-8 characters. It returns 0 to go on, and else ends the reply.
pub type PackrtListener =
    Option<unsafe extern "C" fn(piece: *const c_char, context: *mut c_void) -> c_int>;

/// Opens a language model's folder. Of the options, it takes `device` and `threads`.
///
/// # Safety
/// The folder's library is native code, so open only one that you trust.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packrt_language_load(
    folder: *const c_char,
    options: Option<&PackrtOptions>,
    model: *mut *mut PackrtLanguageModel,
) -> PackrtStatus {
    // SAFETY: the caller vouches for the library and for the pointers.
    report("packrt_language_load", || unsafe {
        let (place, usual) =
            (need(NonNull::new(model), "a place for the model")?, PackrtOptions::default());
        place.write(ptr::null_mut());
        let (folder, given) =
            (Path::new(need(text(folder)?, "a folder")?), options.unwrap_or(&usual));
        if !given.weights.is_null() || given.memory_limit > 0 {
            return Err(bad_input(
                "expected only a device and threads, got weights or a memory limit".into(),
            ));
        }
        let (module, mut options) = (Module::load(library_in(folder)?)?, Options::default());
        options.device = Some(given.device_for(&module)?);
        options.threads = Some(given.threads).filter(|count| *count > 0);
        let model = LanguageModel::with_options(&module, Files::Folder(folder), &options)?;
        place.write(Box::into_raw(Box::new(PackrtLanguageModel(model))));
        Ok(())
    })
}

/// Frees a language model that no call is using, or does nothing for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn packrt_language_free(model: Option<Box<PackrtLanguageModel>>) {
    drop(model);
}

/// Replies to a conversation. `settings` is NULL, or JSON such as `{"max_tokens": 50, "temperature": 0}`.
///
/// # Safety
/// The listener may be called with `context`, on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packrt_generate(
    model: Option<&PackrtLanguageModel>,
    messages: *const PackrtMessage,
    message_count: usize,
    settings: *const c_char,
    listener: PackrtListener,
    context: *mut c_void,
    timeout_seconds: f64,
) -> PackrtStatus {
    // SAFETY: the caller vouches for the listener and for the pointers.
    report("packrt_generate", || unsafe {
        let (model, listener) = (&need(model, "a model")?.0, need(listener, "a listener")?);
        let sampling = Sampling::from_json(text(settings)?.unwrap_or("{}"))?;
        let content = |message: &PackrtMessage| need(text(message.content)?, "a message's content");
        let turn =
            |it: &PackrtMessage| Ok(Message::new(need(text(it.role)?, "a role")?, content(it)?));
        let generation = match items(messages, message_count, "messages")? {
            [plain] if plain.role.is_null() => {
                model.generate(Prompt::Text(content(plain)?), &sampling)
            }
            all => model.generate(
                Prompt::Chat(&all.iter().map(turn).collect::<Result<Vec<_>>>()?),
                &sampling,
            ),
        }?;
        within(timeout_seconds, || {
            for piece in generation {
                if listener(c_text(&piece?).as_ptr(), context) != 0 {
                    break;
                }
            }
            Ok(())
        })
    })
}
