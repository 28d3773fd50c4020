//! Watches a rules file, or another [`Source`] of rules.

use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Config, ConfigError, ConfigErrorKind, Debouncer, Reader, Watcher, read_text, yaml};

/// A source of rules other than a file. Each read must return the whole text or fail.
pub trait Source: Debug + Send + 'static {
    /// Returns the source's name for logs and errors. It must contain no secret.
    fn name(&self) -> &str;

    /// Returns how long to wait between reads.
    fn interval(&self) -> Duration;

    /// Returns the current text of the rules file. It may block.
    ///
    /// # Errors
    ///
    /// Returns a message if the text cannot be read.
    fn read(&mut self) -> Result<String, String>;

    /// Validates rules that have parsed, before they are activated or saved.
    ///
    /// # Errors
    ///
    /// Returns the reason for rejecting them. While their text is unchanged, they are validated again
    /// at each read.
    fn validate(&mut self, _config: &Config) -> Result<(), String> {
        Ok(())
    }

    /// Saves `text`, which has been activated.
    fn save_last_good(&mut self, _text: &str) {}

    /// Returns the text that an earlier run saved. It is used at start-up if the current text fails.
    fn load_last_good(&self) -> Option<String> {
        None
    }
}

#[derive(Debug)]
enum Target {
    File(PathBuf),
    Source(Box<dyn Source>),
}

/// A watcher that has read its rules once, and has not started.
#[derive(Debug)]
#[must_use]
pub struct Watching {
    reader: Reader,
    target: Target,
    has_own_rules: bool,
    text: Debouncer<Result<String, ConfigError>>,
    /// The error that made it start with the last good text.
    startup_error: Option<ConfigError>,
    /// Why [`Source::validate`] rejected the current text. A later call may accept it.
    rejection: Option<String>,
}

impl Reader {
    /// Reads the file at `path`, and returns it with a watcher that has not started.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read or is invalid.
    pub fn watch(&self, path: impl AsRef<Path>) -> Result<(Config, Watching), ConfigError> {
        let path = path.as_ref();
        let text = read_text(path).map_err(|error| error.in_file(path))?;
        let config = self.yaml(&text).map_err(|error| error.in_file(path))?;
        let watching = Watching::new(self.clone(), Target::File(path.to_owned()), Ok(text));
        let has_own_rules = config.has_own_rules;
        Ok((config, Watching { has_own_rules, ..watching }))
    }

    /// Reads `source`, and returns its rules with a watcher that has not started.
    ///
    /// # Errors
    ///
    /// Fails if the text cannot be read, is invalid, is rejected or has no `rules` key, unless the
    /// [last good text](Source::load_last_good) can be used instead.
    pub fn watch_source(&self, source: impl Source) -> Result<(Config, Watching), ConfigError> {
        let last_good_text = source.load_last_good();
        let mut target = Target::Source(Box::new(source));
        let text = target.read();
        let mut watching = Watching::new(self.clone(), target, text);
        let last_good = last_good_text.map(|text| watching.parse_text(&text));
        match (watching.load_current(), last_good) {
            (Ok(config), _) => Ok((config, watching)),
            (Err(error), Some(Ok(config))) => {
                Ok((config, Watching { startup_error: Some(error), ..watching }))
            }
            (Err(error), Some(Err(other))) if other.message() != error.message() => {
                Err(error.with_note(format_args!("the last good copy is invalid too: {other}")))
            }
            (Err(error), _) => Err(error),
        }
    }
}

impl Target {
    fn name(&self) -> &Path {
        match self {
            Self::File(path) => path,
            Self::Source(source) => Path::new(source.name()),
        }
    }

    fn interval(&self) -> Duration {
        match self {
            Self::File(_) => Watcher::FILE_INTERVAL,
            Self::Source(source) => source.interval(),
        }
    }

    fn read(&mut self) -> Result<String, ConfigError> {
        match self {
            Self::File(path) => read_text(path),
            Self::Source(source) => (source.read())
                .map_err(|message| ConfigError::new(message).with_kind(ConfigErrorKind::Read)),
        }
    }
}

impl Watching {
    fn new(reader: Reader, target: Target, text: Result<String, ConfigError>) -> Self {
        let text = Debouncer::new(text);
        Self { reader, target, has_own_rules: false, text, startup_error: None, rejection: None }
    }

    /// Returns the name of the file or source.
    pub fn name(&self) -> impl Display {
        self.target.name().display()
    }

    /// Returns whether the text that was read has only whitespace and comments.
    #[doc(hidden)]
    pub fn is_blank(&self) -> bool {
        self.text.current.as_deref().is_ok_and(yaml::is_blank)
    }

    /// Starts a thread that logs each change of the rules and passes it to `on_change`. If the last
    /// good text was used at start-up, `on_change` receives the error before this returns.
    ///
    /// # Errors
    ///
    /// Fails if the thread cannot start.
    pub fn start(
        self,
        on_change: impl FnMut(Result<Config, ConfigError>) + Send + 'static,
    ) -> Result<Watcher, ConfigError> {
        self.start_with_validator(|_| Ok(()), on_change)
    }

    /// Like [`start`](Self::start), but a change that fails `validate` is reported as invalid.
    pub(crate) fn start_with_validator(
        mut self,
        validate: impl Fn(&Config) -> Result<(), ConfigError> + Send + 'static,
        mut on_change: impl FnMut(Result<Config, ConfigError>) + Send + 'static,
    ) -> Result<Watcher, ConfigError> {
        match self.startup_error.take() {
            Some(error) => {
                tracing::error!("starting with the last good copy of the rules: {error}");
                on_change(Err(error));
            }
            None => self.save_current(),
        }
        let interval = self.target.interval();
        let poll = move || {
            if let Some(change) = self.poll() {
                let change = change.and_then(|config| {
                    validate(&config).map_err(|error| error.in_file(self.target.name()))?;
                    Ok(config)
                });
                match &change {
                    Ok(config) => {
                        self.save_current();
                        let rules = config.policy.rule_count();
                        tracing::info!(rules, "reloaded {}", self.name());
                    }
                    Err(error) => tracing::error!("keeping the old rules: {error}"),
                }
                on_change(change);
            }
            self.target.interval()
        };
        Watcher::spawn("tidegate-rules", interval, poll).map_err(ConfigError::from_setup)
    }

    /// Reads the rules once, and returns any change. A change to a file is returned by the second
    /// consecutive call that reads it.
    pub fn poll(&mut self) -> Option<Result<Config, ConfigError>> {
        let text = self.target.read();
        if let Target::File(_) = self.target {
            return self.text.update(text).then(|| self.load_current());
        }
        if text != self.text.current {
            self.text.current = text;
            return Some(self.load_current());
        }
        let previous_rejection = self.rejection.take()?;
        let result = self.load_current();
        (self.rejection != Some(previous_rejection)).then_some(result)
    }

    /// Parses and validates the current text.
    fn load_current(&mut self) -> Result<Config, ConfigError> {
        let mut result = self.text.current.clone().and_then(|text| self.parse_text(&text));
        self.rejection = match (&mut self.target, &result) {
            (Target::Source(source), Ok(config)) => source.validate(config).err(),
            _ => None,
        };
        if let Some(rejection) = &self.rejection {
            result = Err(ConfigError::new(rejection));
        }
        result.map_err(|error| error.in_file(self.target.name()))
    }

    fn save_current(&mut self) {
        if let (Target::Source(source), Ok(text)) = (&mut self.target, &self.text.current) {
            source.save_last_good(text);
        }
    }

    /// Parses `text`. It rejects what a failed write can leave behind, as that would remove every limit.
    fn parse_text(&mut self, text: &str) -> Result<Config, ConfigError> {
        if yaml::is_blank(text) {
            return Err(ConfigError::new("the file is empty"));
        }
        let config = self.reader.yaml(text)?;
        // A source that has no data may return `{}`.
        let needs_rules = self.has_own_rules || matches!(self.target, Target::Source(_));
        if needs_rules && !config.has_own_rules {
            return Err(ConfigError::new(
                "the `rules` key is missing; write `rules: []` to limit nothing",
            ));
        }
        self.has_own_rules = config.has_own_rules;
        Ok(config)
    }
}
