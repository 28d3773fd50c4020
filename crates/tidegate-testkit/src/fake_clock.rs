//! A wall clock for child processes that a test can step, using libfaketime.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

/// Environment variables for a child process.
pub type Environment = Vec<(&'static str, String)>;

/// The wall clock of each process that is started with its [`environment`](Self::environment).
/// Monotonic clocks are not affected.
pub struct FakeClock(TempDir);

impl FakeClock {
    /// Creates a clock that shows the real time.
    pub fn create() -> Self {
        let directory = tempfile::tempdir().unwrap();
        // The database servers run as another user.
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        let clock = Self(directory);
        clock.set_offset(0);
        clock
    }

    /// Steps the clock to `offset_seconds` from the real time.
    pub fn set_offset(&self, offset_seconds: i64) {
        let staging_path = self.0.path().join("staging");
        fs::write(&staging_path, format!("{offset_seconds:+}\n")).unwrap();
        fs::rename(staging_path, self.offset_path()).unwrap();
    }

    /// Returns the variables that make a process use this clock.
    ///
    /// # Panics
    ///
    /// Panics if libfaketime is not installed.
    pub fn environment(&self) -> Environment {
        let library = (fs::read_dir("/usr/lib").unwrap().flatten())
            .map(|entry| entry.path().join("faketime/libfaketimeMT.so.1"))
            .find(|path| path.exists())
            .expect("libfaketime is missing; install the package `faketime`");
        vec![
            // Preloading libc replaces Redis's jemalloc, which recurses into libfaketime at start-up.
            ("LD_PRELOAD", format!("{} libc.so.6", library.display())),
            ("FAKETIME_TIMESTAMP_FILE", self.offset_path().display().to_string()),
            ("FAKETIME_NO_CACHE", "1".to_owned()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".to_owned()),
            ("NO_FAKE_STAT", "1".to_owned()),
        ]
    }

    fn offset_path(&self) -> PathBuf {
        self.0.path().join("offset")
    }
}
