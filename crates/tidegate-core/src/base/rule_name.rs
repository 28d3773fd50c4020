//! Interned names of rules and groups.
//!
//! A decision can then carry its rule's name with no allocation and no reference count, and an observer
//! can index an array by it across reloads. Each distinct name is stored for the life of the process.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::error::Invalid;
use super::lock;

const MAX_NAME_BYTES: usize = 256;

/// An interned name.
#[derive(Clone, Copy, Debug, Eq)]
pub struct RuleName(&'static (usize, Box<str>));

impl RuleName {
    /// Interns `name`.
    ///
    /// # Errors
    ///
    /// Fails if `name` is blank, is too long or has a control character.
    pub fn new(name: &str) -> Result<Self, Invalid> {
        static NAMES: Mutex<BTreeMap<&str, RuleName>> = Mutex::new(BTreeMap::new());

        if name.trim().is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control)
        {
            return Err(Invalid::new(format!(
                "a name must be 1 to {MAX_NAME_BYTES} bytes of printable text"
            )));
        }
        let mut names = lock(&NAMES);
        if let Some(&interned) = names.get(name) {
            return Ok(interned);
        }
        let interned = Self(Box::leak(Box::new((names.len(), name.into()))));
        names.insert(interned.as_str(), interned);
        Ok(interned)
    }

    /// Returns the name.
    #[inline]
    pub fn as_str(self) -> &'static str {
        &self.0.1
    }

    /// Returns the number of names that were interned before this one.
    #[inline]
    pub fn index(self) -> usize {
        self.0.0
    }
}

impl PartialEq for RuleName {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}
