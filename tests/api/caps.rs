//! Caps on what a test may take.

use crate::support::{isolated, status_bytes};

/// Runs `body` in a process that gets a further gibibyte, and 30 s of processor time.
pub fn capped(body: impl FnOnce()) {
    isolated(|| {
        let caps =
            [(libc::RLIMIT_DATA, status_bytes("VmData") + (1 << 30)), (libc::RLIMIT_CPU, 30)];
        for (resource, cap) in caps.into_iter().filter(|_| !cfg!(sanitized)) {
            let limit = libc::rlimit { rlim_cur: cap, rlim_max: cap };
            // SAFETY: this only lowers a limit of the test's own process.
            assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
        }
        body();
    });
}
