//! Expands `${NAME}` and `${NAME:-default}` in a value. `$${` is the escape of a literal `${`.

use super::Redactor;

/// A variable's value if it is set, or the reason why it may not be read.
pub type Lookup = Result<Option<String>, String>;

pub fn expand(text: String, mut variable: impl FnMut(&str) -> Lookup) -> Result<String, String> {
    if !text.contains("${") {
        return Ok(text);
    }
    let mut expanded = String::new();
    let mut rest = text.as_str();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (reference, after) = after.split_once('}').ok_or("`${` has no closing `}`")?;
        let (name, default) = reference
            .split_once(":-")
            .map_or((reference, None), |(name, default)| (name, Some(default)));
        let is_name = !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_name || reference.contains("${") {
            return Err("write a variable as `${NAME}` or `${NAME:-default}`".to_owned());
        }
        let value = match (variable(name)?, default) {
            (Some(value), Some(default)) if value.is_empty() => default.to_owned(),
            (Some(value), _) => value,
            (None, Some(default)) => default.to_owned(),
            (None, None) => {
                return Err(format!("the environment variable {name} is not set"));
            }
        };
        expanded.extend([before, &value]);
        rest = after;
    }
    Ok(expanded + rest)
}

/// Like [`expand`], and also returns a redactor for the parts that came from the environment.
pub fn expand_with_redactor(
    text: &str,
    variable: impl Fn(&str) -> Lookup,
) -> Result<(String, Redactor), String> {
    let value = expand(text.to_owned(), &variable)?;
    let mut names = String::new();
    let literal = expand(text.to_owned(), |name| {
        let value = variable(name)?;
        if value.as_ref().is_none_or(String::is_empty) {
            return Ok(value);
        }
        names.extend(["${", name, "}"]);
        Ok(Some(" ".to_owned()))
    })?;
    let redactor =
        if names.is_empty() { Redactor::default() } else { Redactor::new(names, &value, &literal) };
    Ok((value, redactor))
}
