//! The table's synchronization primitives, which loom replaces in its build.

#[cfg(not(tidegate_loom))]
pub use std::sync::{Mutex, MutexGuard, atomic};

#[cfg(tidegate_loom)]
pub use loom::sync::{Mutex, MutexGuard, atomic};

/// Exponential backoff for an entry that another thread has locked.
#[derive(Default)]
pub struct Backoff {
    rounds: u32,
}

impl Backoff {
    /// An immediate retry would bounce the cache line and slow both threads, so the first pause
    /// lasts several cache-line transfers. A long wait means that the lock's holder was
    /// descheduled.
    #[cold]
    pub fn wait(&mut self) {
        #[cfg(tidegate_loom)]
        loom::thread::yield_now();
        #[cfg(not(tidegate_loom))]
        if self.rounds < 4 {
            (0..32 << self.rounds).for_each(|_| std::hint::spin_loop());
        } else {
            std::thread::yield_now();
        }
        self.rounds = self.rounds.saturating_add(1);
    }
}
