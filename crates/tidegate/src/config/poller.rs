//! Polling of configuration files.
//!
//! Files are read at intervals and their text is compared. Unlike file-system events, that detects an
//! overwrite, a rename and a symlink swap alike, on any file system.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// Polls for changes on its own thread, until it is dropped.
#[derive(Debug)]
#[must_use = "dropping the watcher stops it"]
pub struct Watcher(mpsc::Sender<()>);

impl Watcher {
    #[doc(hidden)]
    pub const FILE_INTERVAL: Duration = Duration::from_millis(250);

    /// Calls `poll` on a new thread after `interval`, and then after each interval that it returns.
    #[doc(hidden)]
    pub fn spawn(
        thread_name: &str,
        mut interval: Duration,
        mut poll: impl FnMut() -> Duration + Send + 'static,
    ) -> io::Result<Self> {
        let (stop_sender, stop_receiver) = mpsc::channel();
        std::thread::Builder::new().name(thread_name.to_owned()).spawn(move || {
            while stop_receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                interval = poll();
            }
        })?;
        Ok(Self(stop_sender))
    }

    /// Stops polling.
    pub fn stop(&self) {
        // An error means that the thread has already stopped.
        let _ = self.0.send(());
    }
}

/// Accepts a new value once it is read twice in a row, as the first read may see a partial write.
#[derive(Debug)]
pub struct Debouncer<T> {
    /// The last accepted value.
    pub current: T,
    candidate: Option<T>,
}

impl<T: PartialEq> Debouncer<T> {
    /// Starts with `current` accepted.
    pub fn new(current: T) -> Self {
        Self { current, candidate: None }
    }

    /// Records a read of `value`, and returns whether that changed `current`.
    pub fn update(&mut self, value: T) -> bool {
        let is_repeated = self.candidate.take().as_ref() == Some(&value);
        if is_repeated {
            self.current = value;
        } else if value != self.current {
            self.candidate = Some(value);
        }
        is_repeated
    }
}
