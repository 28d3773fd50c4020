//! Redacts the values of `${NAME}` variables from error messages, which `/health` shows without
//! authentication.

use std::fmt::{self, Display};
use std::sync::Arc;

use percent_encoding::percent_decode_str;

/// A server may truncate a name that it echoes, so a word's prefix of at least this length is
/// redacted too.
const MIN_PREFIX_LENGTH: usize = 8;

/// Redacts the parts of settings that came from environment variables. The default redacts nothing.
#[derive(Clone, Default)]
pub struct Redactor(Option<Arc<[Expansion]>>);

#[derive(Clone)]
struct Expansion {
    /// The variable references as written, such as `${NAME}`.
    variables: String,
    words: Vec<String>,
}

fn split_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

impl Redactor {
    /// Creates a redactor for `value`, the result of expanding `variables`. Words that also occur
    /// in `literal`, the rest of the setting, are not redacted.
    pub fn new(variables: String, value: &str, literal: &str) -> Self {
        let decoded = percent_decode_str(value).decode_utf8_lossy();
        let (lowercase, literal_words) =
            (decoded.to_lowercase(), Vec::from_iter(split_words(literal)));
        let candidates = [value, &decoded, &lowercase].into_iter().flat_map(split_words);
        let words =
            candidates.filter(|word| !literal_words.contains(word)).map(str::to_owned).collect();
        Self(Some([Expansion { variables, words }].into()))
    }

    fn expansions(&self) -> &[Expansion] {
        self.0.as_deref().unwrap_or_default()
    }

    /// Returns the variable references as written, or `None` if there are none.
    pub fn variables(&self) -> Option<String> {
        let references =
            Vec::from_iter(self.0.as_ref()?.iter().map(|expansion| &*expansion.variables));
        Some(references.join(", "))
    }

    fn find_variables(&self, word: &str) -> Option<&str> {
        let is_match = |secret: &String| {
            secret == word || word.len() >= MIN_PREFIX_LENGTH && secret.starts_with(word)
        };
        self.expansions()
            .iter()
            .find(|expansion| expansion.words.iter().any(is_match))
            .map(|expansion| &*expansion.variables)
    }

    /// Returns `text` with each sequence of words from a variable replaced by `${NAME}`. It matches
    /// words because an error usually quotes a host, a user or a directory rather than the full
    /// value.
    pub fn redact(&self, text: impl Display) -> String {
        let (text, mut redacted) = (text.to_string(), String::new());
        let (mut rest, mut previous) = (&*text, None);
        while let Some(word) = split_words(rest).next()
            && let Some((gap, after)) = rest.split_once(word)
        {
            let variables = self.find_variables(word);
            let continues = variables.is_some() && variables == previous && !gap.contains(' ');
            if !continues {
                redacted.extend([gap, variables.unwrap_or(word)]);
            }
            (rest, previous) = (after, variables);
        }
        redacted + rest
    }
}

impl FromIterator<Redactor> for Redactor {
    fn from_iter<I: IntoIterator<Item = Self>>(redactors: I) -> Self {
        let expansions = Vec::from_iter(
            redactors.into_iter().flat_map(|redactor| redactor.expansions().to_vec()),
        );
        Self((!expansions.is_empty()).then(|| expansions.into()))
    }
}

/// All redactors are equal, so that settings compare by value, with or without variables.
impl PartialEq for Redactor {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Redactor {}

impl fmt::Debug for Redactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.expansions().iter().map(|expansion| &expansion.variables))
            .finish()
    }
}
