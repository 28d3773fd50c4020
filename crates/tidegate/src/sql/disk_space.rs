//! Detects a disk that has no space left.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use super::permissions;

/// Enough for a new SQLite database with its log and index.
const PROBE_BYTES: usize = 512 << 10;

/// Returns whether `error` says that a write failed for lack of space or of quota.
pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
    )
}

/// Tests whether `directory` is writable, by writing a temporary file.
pub async fn probe_directory(directory: &Path) -> io::Result<()> {
    let directory = directory.to_owned();
    let write_probe = move || {
        permissions::create_directory(&directory)?;
        let path = directory.join(format!("{:032x}.probe", crate::random_u128()));
        let mut file = permissions::create_file(&path)?;
        let written = file.write_all(&vec![0; PROBE_BYTES]).and_then(|()| file.sync_data());
        drop(file);
        written.and(fs::remove_file(&path))
    };
    tokio::task::spawn_blocking(write_probe).await?
}
