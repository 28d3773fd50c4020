//! The directory in which one server persists its state.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use tidegate::internal::is_disk_full;

use crate::base::mutex::lock;

/// Exclusive access to a data directory. Clones share the lock.
#[derive(Clone)]
pub struct DataDirectory {
    directory: PathBuf,
    /// `None` while the disk is too full to create the lock file.
    lock_file: Arc<Mutex<Option<File>>>,
}

impl DataDirectory {
    /// Creates and locks `directory`. On a full disk, both are deferred to the first write.
    pub fn open(directory: &Path) -> Result<Self> {
        let data_directory = Self { directory: directory.to_owned(), lock_file: Arc::default() };
        let path = directory.display();
        match data_directory.acquire_lock() {
            Err(error) if is_disk_full(&error) => {
                tracing::error!(
                    "cannot use the data directory {path} until there is space: {error}"
                );
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("another server is using {path}; give this one its own --data-dir")
            }
            result => result.with_context(|| {
                format!("cannot use the data directory {path}; choose one with --data-dir")
            })?,
        }
        Ok(data_directory)
    }

    fn acquire_lock(&self) -> io::Result<()> {
        let mut lock_file = lock(&self.lock_file);
        if lock_file.is_none() {
            let mut builder = DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
            builder.recursive(true).create(&self.directory)?;
            let file = create_private_file(&self.path("lock"))?;
            file.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => {
                    io::Error::new(ErrorKind::WouldBlock, "another server has locked the directory")
                }
                TryLockError::Error(error) => error,
            })?;
            *lock_file = Some(file);
        }
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn replace_file(
        &self,
        name: &str,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.acquire_lock()?;
        replace_file(&self.directory, name, write)
    }
}

/// Atomically replaces the file `name` in `directory` with a new file that only its owner can read.
pub fn replace_file(
    directory: &Path,
    name: &str,
    write: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    let partial_path = directory.join(name).with_added_extension("partial");
    let write_and_rename = || {
        let file = create_private_file(&partial_path)?;
        write(&file)?;
        file.sync_all()?;
        fs::rename(&partial_path, directory.join(name))?;
        #[cfg(unix)]
        File::open(directory)?.sync_all()?;
        Ok(())
    };
    // Removing the partial file releases its space on a full disk.
    write_and_rename().inspect_err(|_| drop(fs::remove_file(&partial_path)))
}

fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(true).open(path)
}
