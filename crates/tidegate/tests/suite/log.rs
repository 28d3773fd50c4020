//! Captures the library's log from every thread, and therefore from every test.

use std::io::{self, Write};
use std::sync::{Mutex, Once};

static CAPTURED: Mutex<Vec<u8>> = Mutex::new(Vec::new());

pub struct Log(());

impl Log {
    pub fn start() -> Self {
        static STARTED: Once = Once::new();
        STARTED.call_once(|| {
            let subscriber = tracing_subscriber::fmt().with_writer(|| Self(())).finish();
            tracing::subscriber::set_global_default(subscriber).unwrap();
        });
        Self(())
    }

    /// Returns the lines that contain `marker`, which must be unique to the calling test.
    pub fn lines_with(&self, marker: &str) -> Vec<String> {
        let text = String::from_utf8(CAPTURED.lock().unwrap().clone()).unwrap();
        text.lines().filter(|line| line.contains(marker)).map(String::from).collect()
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        CAPTURED.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
