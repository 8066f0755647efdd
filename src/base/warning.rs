use std::fmt::Display;
use std::io::Write;

use tracing::subscriber::NoSubscriber;

/// Tells the user of something that they must not miss: through `tracing` if the program has a
/// subscriber, and otherwise on standard error.
#[cold]
pub(crate) fn warn_user(message: impl Display) {
    if tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        let _ = writeln!(std::io::stderr(), "packrt: warning: {message}");
    } else {
        tracing::warn!("{message}");
    }
}
