//! The process-wide registry of the names of custom algorithms.

use std::sync::{Mutex, OnceLock, PoisonError};

use crate::{Algorithm, Invalid};

/// The maximum number of custom algorithms in one process.
pub const MAX_CUSTOM_ALGORITHMS: usize = 64;
const MAX_NAME_LENGTH: usize = 64;

static NAMES: [OnceLock<Box<str>>; MAX_CUSTOM_ALGORITHMS] =
    [const { OnceLock::new() }; MAX_CUSTOM_ALGORITHMS];

/// An algorithm that the application has registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Custom(u8);

impl Custom {
    /// Registers `name`. `install` receives the algorithm's [`index`](Self::index) before the name
    /// becomes visible to other threads.
    #[doc(hidden)]
    pub fn register(name: &str, install: impl FnOnce(usize)) -> Result<Self, Invalid> {
        static REGISTRATION_LOCK: Mutex<()> = Mutex::new(());
        let _guard = REGISTRATION_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let is_valid_byte = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        let index = Self::all().count();
        let problem =
            if !(1..=MAX_NAME_LENGTH).contains(&name.len()) || !name.bytes().all(is_valid_byte) {
                format!("a name is up to {MAX_NAME_LENGTH} lower-case letters, digits and hyphens")
            } else if Algorithm::all().any(|other| other.name() == name) {
                "the name is taken".to_owned()
            } else if index == MAX_CUSTOM_ALGORITHMS {
                format!("the maximum of {MAX_CUSTOM_ALGORITHMS} custom algorithms is reached")
            } else {
                install(index);
                NAMES[index].get_or_init(|| name.into());
                return Ok(Self(index as u8));
            };
        Err(Invalid::new(format!("cannot register `{}`: {problem}", name.escape_debug())))
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..).zip(&NAMES).map_while(|(index, name)| name.get().map(|_| Self(index)))
    }

    /// Returns the algorithm's position in the order of registration.
    #[doc(hidden)]
    pub fn index(self) -> usize {
        self.0.into()
    }

    pub(crate) fn name(self) -> &'static str {
        NAMES[self.index()].get().expect("only `register` creates a `Custom`")
    }

    /// Returns the FNV-1a hash of the name, which does not depend on the order of registration.
    pub(crate) fn id(self) -> u64 {
        let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        self.name().bytes().fold(0xcbf2_9ce4_8422_2325, mix)
    }
}
