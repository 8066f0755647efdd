//! Caps on what a test may take.

use crate::support::{isolated, status_bytes};

/// Changes a soft limit of this process, which must be a test's own.
pub fn set_cap(resource: libc::__rlimit_resource_t, cap: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls only read or fill in the local structure.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &raw mut limit), 0);
        limit.rlim_cur = cap.min(limit.rlim_max);
        assert_eq!(libc::setrlimit(resource, &limit), 0);
    }
}

/// Runs `body` in a process that gets a further gibibyte, and 30 s of processor time.
pub fn capped(body: impl FnOnce()) {
    isolated(|| {
        if !cfg!(sanitized) {
            set_cap(libc::RLIMIT_DATA, status_bytes("VmData") + (1 << 30));
            set_cap(libc::RLIMIT_CPU, 30);
        }
        body();
    });
}
