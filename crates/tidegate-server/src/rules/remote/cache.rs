//! The last known good rules from a URL, for starting while that URL is unavailable.
//!
//! The cache is a rules file. Its first line is a comment with the format version and a digest of
//! the source.

use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::base::data_directory::replace_file;

const FILE_NAME: &str = "last-good-rules.yaml";

pub struct RulesCache {
    directory: PathBuf,
    first_line: String,
    unsaved: Option<String>,
    has_logged_error: bool,
}

impl RulesCache {
    pub fn new(directory: &Path, identity: &[u8]) -> Self {
        let digest = hex::encode(Sha256::digest(identity));
        let first_line = format!("# tidegate-copy 1 {digest}\n");
        Self { directory: directory.to_owned(), first_line, unsaved: None, has_logged_error: false }
    }

    /// Returns the cached rules, or `None` if there are none for this source.
    pub fn load(&self) -> Option<String> {
        let text = std::fs::read_to_string(self.directory.join(FILE_NAME)).ok()?;
        text.strip_prefix(&self.first_line).map(str::to_owned)
    }

    pub fn replace(&mut self, text: &str) {
        self.unsaved = Some(text.trim_start_matches('\u{feff}').to_owned());
        self.save();
    }

    /// Writes the latest text, unless it is already saved.
    pub fn save(&mut self) {
        let Some(text) = &self.unsaved else { return };
        let first_line = &self.first_line;
        match replace_file(&self.directory, FILE_NAME, |mut file| {
            write!(file, "{first_line}{text}")
        }) {
            Ok(()) => (self.unsaved, self.has_logged_error) = (None, false),
            Err(_) if self.has_logged_error => {}
            Err(error) => {
                let path = self.directory.join(FILE_NAME);
                tracing::error!("cannot cache the rules in {}: {error}", path.display());
                self.has_logged_error = true;
            }
        }
    }
}
