//! Fixed indices for the most common attributes, so that reading one compares no names.

use std::ops::BitOr;

/// The position of an attribute's value in a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each variant is named after its attribute")]
pub enum Slot {
    Ip,
    Path,
    Method,
    Host,
    User,
    Tenant,
    Plan,
    Key,
    /// Any other attribute, which is found by its name.
    Other,
}

impl Slot {
    /// The names of the attributes that have a slot of their own, in the order of the variants.
    pub const NAMES: [&str; Self::Other as usize] =
        ["ip", "path", "method", "host", "user", "tenant", "plan", "key"];

    /// Returns the slot of the attribute `name`, in any letter case. For a literal it is a constant.
    #[inline(always)]
    pub fn from_name(name: &str) -> Self {
        match name {
            "ip" => Self::Ip,
            "path" => Self::Path,
            "method" => Self::Method,
            "host" => Self::Host,
            "user" => Self::User,
            "tenant" => Self::Tenant,
            "plan" => Self::Plan,
            "key" => Self::Key,
            _ if name.len() > "method".len() => Self::Other,
            _ => Self::from_mixed_case_name(name),
        }
    }

    #[inline(never)]
    fn from_mixed_case_name(name: &str) -> Self {
        let known_name = Self::NAMES.into_iter().find(|known| known.eq_ignore_ascii_case(name));
        known_name.map_or(Self::Other, Self::from_name)
    }
}

/// A set of [`Slot`]s, as a bit mask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotSet(pub u16);

impl SlotSet {
    /// The set of every slot.
    pub const ALL: Self = Self(u16::MAX);

    /// Returns whether `slot` is in the set.
    #[inline(always)]
    pub fn contains(self, slot: Slot) -> bool {
        self.0 & 1 << slot as u16 != 0
    }

    /// Returns whether the set has no slot.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl BitOr for SlotSet {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Collects the slots of attribute names.
impl<'a> FromIterator<&'a str> for SlotSet {
    fn from_iter<I: IntoIterator<Item = &'a str>>(names: I) -> Self {
        Self(names.into_iter().fold(0, |mask, name| mask | 1 << Slot::from_name(name) as u16))
    }
}
