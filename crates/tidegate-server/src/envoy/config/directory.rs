//! Reads and watches a directory of Envoy configuration files.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use tidegate::config::{Debouncer, Watcher};
use walkdir::{DirEntry, WalkDir};

use super::Domains;

const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone, PartialEq, Eq)]
pub struct ConfigFile {
    pub path: PathBuf,
    pub text: String,
}

/// The files' contents, or the error from reading them.
type ReadResult = Result<Vec<ConfigFile>, String>;

pub struct ConfigDirectory {
    pub path: PathBuf,
    merges_domains: bool,
    files: Debouncer<ReadResult>,
}

impl ConfigDirectory {
    /// Loads a directory or a single file.
    pub fn open(path: PathBuf, merges_domains: bool) -> Result<(Self, Domains)> {
        let files = read_files(&path)?;
        let domains = Domains::load(&files, merges_domains)?;
        Ok((Self { path, merges_domains, files: Debouncer::new(Ok(files)) }, domains))
    }

    /// Checks that `path` would load. A parse error is not quoted, because `path` could be any
    /// file.
    pub fn check(path: &Path, merges_domains: bool) -> Result<()> {
        ensure!(
            Domains::load(&read_files(path)?, merges_domains).is_ok(),
            "invalid Envoy configuration in {0}; run `tidegate validate {0}` for details",
            path.display()
        );
        Ok(())
    }

    pub fn watch(
        mut self,
        mut on_change: impl FnMut(Result<Domains>) + Send + 'static,
    ) -> io::Result<Watcher> {
        Watcher::spawn("tidegate-envoy", Watcher::FILE_INTERVAL, move || {
            if self.files.update(read_files(&self.path).map_err(|error| format!("{error:#}"))) {
                on_change(match &self.files.current {
                    Ok(files) => Domains::load(files, self.merges_domains),
                    Err(error) => Err(anyhow!("{error}")),
                });
            }
            Watcher::FILE_INTERVAL
        })
    }
}

/// Reads the configuration files under `root`. Finding none is an error, because a volume that
/// failed to mount would otherwise remove every limit.
pub fn read_files(root: &Path) -> Result<Vec<ConfigFile>> {
    let mut files = Vec::new();
    let mut remaining_bytes = MAX_BYTES;
    let entries = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path())) {
        let entry = match entry {
            // An editor's lock file is a hidden, dangling symlink.
            Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => continue,
            entry => entry.context("cannot read the Envoy configuration files")?,
        };
        if is_config(&entry) {
            let path = entry.into_path();
            let text = read_text(&path, &mut remaining_bytes)
                .with_context(|| path.display().to_string())?;
            files.push(ConfigFile { path, text });
        }
    }
    ensure!(!files.is_empty(), "{}: the directory contains no YAML file", root.display());
    Ok(files)
}

/// A ConfigMap stores its files in a hidden directory and symlinks them, so they would be read
/// twice.
fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Excludes files with other extensions, such as backups, unless the file is the root itself.
fn is_config(entry: &DirEntry) -> bool {
    let is_yaml = entry.path().extension().is_none_or(|extension| {
        ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    });
    entry.file_type().is_file() && (is_yaml || entry.depth() == 0)
}

fn read_text(path: &Path, remaining_bytes: &mut u64) -> Result<String> {
    let mut bytes = Vec::new();
    let size = File::open(path)?.take(*remaining_bytes + 1).read_to_end(&mut bytes)?;
    *remaining_bytes = remaining_bytes
        .checked_sub(size as u64)
        .context("the Envoy configuration files may be at most 16 MiB in total")?;
    String::from_utf8(bytes).ok().context("the file is not valid UTF-8")
}
