//! Parses and normalizes the value of an `Authorization` header.

use std::borrow::Cow;

/// The schemes whose conventional form is not a capitalized word. A counter's key and a subject's id
/// contain that form.
const MIXED_CASE_SCHEMES: [&str; 6] =
    ["ApiKey", "Api-Key", "AWS4-HMAC-SHA256", "DPoP", "NTLM", "OAuth"];

/// Splits `value` into its scheme and its credentials.
fn split_scheme(value: &str) -> Option<(&str, &str)> {
    let (scheme, credentials) = value.trim_ascii().split_once([' ', '\t'])?;
    Some((scheme, credentials.trim_ascii_start()))
}

/// Returns the token in `authorization`, if its scheme is `Bearer` in any letter case.
pub fn parse_bearer_token(authorization: &str) -> Option<&str> {
    let (scheme, token) = split_scheme(authorization)?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

/// Returns `value` with its scheme in conventional letter case, followed by one space. RFC 9110 makes the
/// scheme case-insensitive, so a server accepts every such form as the same credential.
pub fn normalize_authorization(value: &str) -> Cow<'_, str> {
    let is_scheme_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let Some((scheme, credentials)) =
        split_scheme(value).filter(|(scheme, _)| scheme.bytes().all(is_scheme_byte))
    else {
        return value.trim_ascii().into();
    };
    let mut known_schemes = ["Bearer"].into_iter().chain(MIXED_CASE_SCHEMES);
    let scheme: Cow<'_, str> = match known_schemes.find(|known| known.eq_ignore_ascii_case(scheme))
    {
        Some(known) => known.into(),
        None => (scheme[..1].to_ascii_uppercase() + &scheme[1..].to_ascii_lowercase()).into(),
    };
    if value.strip_prefix(&*scheme).and_then(|rest| rest.strip_prefix(' ')) == Some(credentials) {
        return value.into();
    }
    [&scheme, " ", credentials].concat().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_scheme_and_the_spacing_are_normalized() {
        for (value, expected) in [
            ("Bearer aB", "Bearer aB"),
            (" bEARER \t aB ", "Bearer aB"),
            ("BASIC aB==", "Basic aB=="),
            ("apikey aB", "ApiKey aB"),
            ("digest a=1,  b=2", "Digest a=1,  b=2"),
            ("aB", "aB"),
            ("*aB cD", "*aB cD"),
            ("é aB", "é aB"),
            ("", ""),
        ] {
            assert_eq!(normalize_authorization(value), expected);
        }
    }
}
