//! The validation error, and name lookups that suggest the closest match.

use std::fmt;

/// The error for an invalid limit, pattern or rule. Its message names the value and suggests a fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid(String);

impl Invalid {
    /// Creates an error with `message`.
    #[doc(hidden)]
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// Creates the error for a `name` that is not in `known`. The message calls the value `kind`,
    /// and suggests the most similar known name or lists them all.
    pub fn unknown<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        const MAX_LISTED_NAMES: usize = 20;
        let known: Vec<&str> = known.into_iter().collect();
        // The comparison is quadratic in the length of `name`, which is untrusted input.
        let name: String = name.chars().take(128).collect();
        let lowercase = name.to_lowercase();
        let similarity = |other: &str| strsim::jaro_winkler(&lowercase, &other.to_lowercase());
        let nearest = known
            .iter()
            .map(|&other| (similarity(other), other))
            .max_by(|a, b| a.0.total_cmp(&b.0));
        let hint = match nearest {
            None => "there are none".to_owned(),
            Some((similarity, other)) if similarity >= 0.75 || known.len() > MAX_LISTED_NAMES => {
                format!("did you mean `{other}`?")
            }
            Some(_) => format!("expected one of `{}`", known.join("`, `")),
        };
        Self(format!("unknown {kind} `{}`; {hint}", name.escape_debug()))
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Invalid {}

/// Returns the value in `choices` whose name is `text`, ignoring ASCII case and accepting `_` for
/// `-`.
///
/// # Errors
///
/// Returns an error that calls the value `kind` if no name matches.
pub fn choose<T: Copy>(kind: &str, text: &str, choices: &[(&str, T)]) -> Result<T, Invalid> {
    let normalized = text.trim().replace('_', "-");
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&normalized));
    found
        .map(|&(_, choice)| choice)
        .ok_or_else(|| Invalid::unknown(kind, text, choices.iter().map(|&(name, _)| name)))
}

/// Checks that `name` is a valid attribute name.
///
/// # Errors
///
/// Returns an error if `name` is empty, contains whitespace or reserved punctuation, or has an
/// incomplete or plural family prefix, such as `header.` or `headers.host`.
pub fn check_attribute_name(name: &str) -> Result<(), Invalid> {
    const FAMILIES: [&str; 5] = ["header", "cookie", "query", "claim", "param"];
    let lowercase = name.to_ascii_lowercase();
    let is_reserved = |c: char| c.is_whitespace() || c.is_control() || "(),*+".contains(c);
    let is_bare_family = FAMILIES.contains(&&*lowercase) && lowercase != "query";
    if name.is_empty() || name.ends_with('.') || is_bare_family || name.contains(is_reserved) {
        return Err(Invalid::new(format!(
            "`{}` is not an attribute; write a name such as `user` or `header.x-api-key`, \
             and several as a list",
            name.escape_debug()
        )));
    }
    match lowercase.split_once("s.") {
        Some((family, _)) if FAMILIES.contains(&family) => {
            Err(Invalid::unknown("attribute family", &format!("{family}s"), FAMILIES))
        }
        _ => Ok(()),
    }
}
