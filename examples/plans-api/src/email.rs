//! E-mail addresses, normalized to identify an account.

/// The longest address that SMTP carries (RFC 5321).
const MAX_BYTES: usize = 254;

/// An address in lower case, so that accounts are case-insensitive.
pub struct Email(String);

impl Email {
    /// Validates the syntax only, because verifying an address requires sending a message to it.
    pub fn parse(text: &str) -> Option<Self> {
        let address = text.to_lowercase();
        let (mailbox, domain) = address.split_once('@')?;
        let is_plausible = address.len() <= MAX_BYTES
            && !mailbox.is_empty()
            && !domain.contains('@')
            && !domain.split('.').any(str::is_empty)
            && !address.contains(|c: char| c.is_whitespace() || c.is_control());
        is_plausible.then_some(Self(address))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
