use std::borrow::Cow;
use std::error::Error as StdError;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, io};

/// The result of a fallible operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], named as in Python and in TVM's C interfaces.
///
/// The set is open, since a kernel may raise any name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ErrorKind(Cow<'static, str>);

impl ErrorKind {
    /// An argument of the wrong type, or the wrong number of arguments.
    pub const TYPE: Self = Self(Cow::Borrowed("TypeError"));
    /// A value of the right type that cannot be used, such as a wrong shape or a damaged file.
    pub const VALUE: Self = Self(Cow::Borrowed("ValueError"));
    /// An index out of range.
    pub const INDEX: Self = Self(Cow::Borrowed("IndexError"));
    /// A name that does not exist.
    pub const KEY: Self = Self(Cow::Borrowed("KeyError"));
    /// An assertion in a model that does not hold.
    pub const ASSERTION: Self = Self(Cow::Borrowed("AssertionError"));
    /// A tensor's memory is borrowed in a way that conflicts with the request.
    pub const BORROW: Self = Self(Cow::Borrowed("BufferError"));
    /// The host or a device is out of memory.
    pub const OUT_OF_MEMORY: Self = Self(Cow::Borrowed("MemoryError"));
    /// Valid input that this runtime or device does not support.
    pub const UNSUPPORTED: Self = Self(Cow::Borrowed("NotImplementedError"));
    /// Calls are nested too deeply.
    pub const RECURSION: Self = Self(Cow::Borrowed("RecursionError"));
    /// The operating system refused an operation.
    pub const IO: Self = Self(Cow::Borrowed("OSError"));
    /// The request is at fault: a model from `packrt-compile` refused the names, types, shapes or
    /// values of its inputs.
    pub const INPUT: Self = Self(Cow::Borrowed("InputError"));
    /// A [`Cancellation`](crate::Cancellation) stopped the call.
    pub const CANCELLED: Self = Self(Cow::Borrowed("CancelledError"));
    /// The call passed its deadline.
    pub const TIMEOUT: Self = Self(Cow::Borrowed("TimeoutError"));
    /// Anything else, including driver faults and panics in callbacks.
    pub const RUNTIME: Self = Self(Cow::Borrowed("RuntimeError"));

    /// The kind called `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self(Cow::Owned(name.into()))
    }

    /// The kind's name, such as `ValueError`.
    pub fn name(&self) -> &str {
        &self.0
    }
}

/// So that `error.kind() == ErrorKind::VALUE` reads as it should.
impl PartialEq<ErrorKind> for &ErrorKind {
    fn eq(&self, other: &ErrorKind) -> bool {
        self.0 == other.0
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A failure: its kind, a message, and possibly the error that caused it.
///
/// All three survive a trip through native frames, as when a kernel calls a closure that fails.
///
/// ```
/// # use packrt::{Error, ErrorKind, Function};
/// let half = Function::new(|x: i64| match x % 2 {
///     0 => Ok(x / 2),
///     _ => Err(Error::new(ErrorKind::VALUE, format!("expected an even number, got {x}"))),
/// });
/// assert_eq!(half.call::<i64>((4,))?, 2);
/// let error = half.call::<i64>((3,)).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::VALUE);
/// assert!(error.message().contains("got 3"));
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    /// An error with no source.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), source: None }))
    }

    /// Attaches the error that [`source`](StdError::source) returns.
    #[must_use]
    pub fn with_source(mut self, source: impl StdError + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(source));
        self
    }

    /// The error's class.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// What went wrong, without the kind.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Puts the name of the enclosing operation before the message.
    #[cold]
    #[must_use]
    pub fn context(mut self, operation: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{operation}: {}", details.message);
        self
    }

    #[cold]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, fmt::format(message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.0.kind, self.0.message)
    }
}

// The same text as `Display`, so that `?` in `main` reads well.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<io::Error> for Error {
    fn from(source: io::Error) -> Self {
        let remedy = if is_out_of_descriptors(&source) { NO_DESCRIPTORS } else { "" };
        Self::new(ErrorKind::IO, format!("{remedy}{source}")).with_source(source)
    }
}

pub(crate) const NO_DESCRIPTORS: &str =
    "no file descriptor is left; close some files, or raise `ulimit -n`: ";

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    // `ENFILE` and `EMFILE`. Libraries wrap them, which hides the number and keeps the text.
    cfg!(unix)
        && ["(os error 23)", "(os error 24)"].iter().any(|code| error.to_string().contains(code))
}

/// Names the operation in a failed result.
pub(crate) trait Context<T> {
    fn context<D: fmt::Display>(self, operation: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    #[inline]
    fn context<D: fmt::Display>(self, operation: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().context(operation()))
    }
}

/// Runs `body`, turning a panic into an error so that it never reaches a C frame.
#[inline]
pub(crate) fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(from_panic(payload)))
}

#[cold]
fn from_panic(payload: Box<dyn std::any::Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    match text.or(payload.downcast_ref::<&str>().copied()) {
        Some(text) => error!(RUNTIME, "panicked: {text}"),
        None => {
            // Dropping an unknown payload could panic again.
            std::mem::forget(payload);
            error!(RUNTIME, "panicked")
        }
    }
}

macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::formatted($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

macro_rules! fail {
    ($($error:tt)+) => { return Err($crate::base::error!($($error)+)) };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::base::fail!($($error)+);
        }
    };
}

pub(crate) use {ensure, error, fail};
