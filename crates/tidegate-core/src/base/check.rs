//! The input of a decision.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use super::attribute_slot::Slot;

type NamedValue<'a> = (Cow<'a, str>, Cow<'a, str>);
/// The first attributes without a [`Slot`]. A `SmallVec` would make [`Check`] invariant in its lifetime.
type InlineOthers<'a> = [Option<(&'a str, &'a str)>; 2];

/// What a check owns, or has no inline capacity for.
#[derive(Clone, Default)]
struct Heap<'a> {
    /// A borrowed value in the same slot takes precedence.
    slots: [Option<String>; Slot::NAMES.len()],
    others: Vec<NamedValue<'a>>,
    /// The attributes that have several values, with their names.
    lists: Vec<(Cow<'a, str>, Vec<String>)>,
    rules: Vec<Cow<'a, str>>,
}

/// A request to decide on, as text attributes and a cost.
///
/// ```
/// let check = tidegate::Check::new().with("user", "alice").with("path", "/api/search").cost(5);
/// assert_eq!(check.get("user"), Some("alice"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Check<'a> {
    slots: [Option<&'a str>; Slot::NAMES.len()],
    inline_others: InlineOthers<'a>,
    /// It is passed by value to functions that are not inlined. If they took the check's address, each
    /// call of a builder method would copy the whole check.
    heap: Option<Box<Heap<'a>>>,
    /// The first rule that was selected, if its name is borrowed.
    inline_rule: Option<&'a str>,
    /// The attribute `ip`, if the caller has it already parsed.
    pub(crate) address: Option<IpAddr>,
    pub(crate) cost: u64,
    pub(crate) has_detail: bool,
    pub(crate) skips_fallback_rules: bool,
    pub(crate) hold_duration: Option<Duration>,
}

impl<'a> Check<'a> {
    /// Creates a check with no attributes and a cost of 1.
    #[inline]
    pub fn new() -> Self {
        Self {
            slots: [None; _],
            inline_others: [None; _],
            heap: None,
            inline_rule: None,
            address: None,
            cost: 1,
            has_detail: false,
            skips_fallback_rules: false,
            hold_duration: None,
        }
    }

    /// Sets the attribute `name` to `value`. Names are case-insensitive.
    #[inline(always)]
    pub fn with(mut self, name: impl Into<Cow<'a, str>>, value: impl Into<Cow<'a, str>>) -> Self {
        self.set(name, value);
        self
    }

    /// Sets the attribute `name` to `value`, and returns whether it already had a value.
    #[inline(always)]
    pub fn set(&mut self, name: impl Into<Cow<'a, str>>, value: impl Into<Cow<'a, str>>) -> bool {
        let name = name.into();
        self.set_in_slot(Slot::from_name(&name), name, value.into())
    }

    /// Like [`set`](Self::set), where `slot` is the slot of `name`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn set_in_slot(&mut self, slot: Slot, name: Cow<'a, str>, value: Cow<'a, str>) -> bool {
        let had_value;
        if slot == Slot::Other {
            (self.inline_others, self.heap, had_value) =
                set_other(self.inline_others, self.heap.take(), name, value);
            return had_value;
        }
        had_value = self.get_in_slot(slot, &name).is_some();
        self.slots[slot as usize] = match value {
            Cow::Borrowed(value) => Some(value),
            Cow::Owned(value) => {
                self.heap = Some(set_owned(self.heap.take(), slot, value));
                None
            }
        };
        had_value
    }

    /// Sets the attribute `name` to a list, such as a user's groups. A condition on it holds if any of
    /// `members` matches. As the `plan`, it selects the rule's first plan that is a member. It cannot be
    /// a key, and a single value of the same name takes precedence.
    pub fn with_list(
        mut self,
        name: impl Into<Cow<'a, str>>,
        members: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.set_list(name, members.into_iter().map(Into::into).collect());
        self
    }

    /// Like [`with_list`](Self::with_list), but modifies the check.
    #[doc(hidden)]
    pub fn set_list(&mut self, name: impl Into<Cow<'a, str>>, members: Vec<String>) {
        let name = name.into();
        let lists = &mut self.heap.get_or_insert_default().lists;
        lists.retain(|(other, _)| !is_same_name(other, &name));
        lists.push((name, members));
    }

    /// Returns the members of the attribute `name`, if it is a [list](Self::with_list).
    #[inline(always)]
    pub fn get_list(&self, name: &str) -> Option<&[String]> {
        let mut lists = self.heap.as_ref()?.lists.iter();
        lists.find(|(other, _)| is_same_name(other, name)).map(|(_, members)| &**members)
    }

    /// Returns the name and members of every list.
    #[doc(hidden)]
    pub fn iter_lists(&self) -> impl Iterator<Item = (&str, &[String])> {
        let lists = self.heap.iter().flat_map(|heap| &heap.lists);
        lists.map(|(name, members)| (&**name, &**members))
    }

    /// Returns a copy that borrows nothing.
    #[doc(hidden)]
    pub fn to_static(&self) -> Check<'static> {
        let Self { address, cost, has_detail, skips_fallback_rules, hold_duration, .. } = *self;
        let mut copy = Check {
            address,
            cost,
            has_detail,
            skips_fallback_rules,
            hold_duration,
            ..Check::new()
        };
        for (name, value) in self.attributes() {
            copy.set(name.to_owned(), value.to_owned());
        }
        for (name, members) in self.iter_lists() {
            copy.set_list(name.to_owned(), members.to_vec());
        }
        self.iter_named_rules().fold(copy, |copy, name| copy.rule(name.to_owned()))
    }

    /// Sets the attribute `ip` from a parsed address. A value set as text takes precedence.
    #[doc(hidden)]
    #[inline]
    pub fn set_address(&mut self, address: IpAddr) {
        self.address = Some(address);
    }

    /// Sets the cost. A cost of 0 reads every limit and charges nothing.
    #[inline(always)]
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = cost;
        self
    }

    /// Selects the rule `name`. A check that selects rules gets only those, regardless of their
    /// `match`.
    #[inline(always)]
    pub fn rule(mut self, name: impl Into<Cow<'a, str>>) -> Self {
        match name.into() {
            Cow::Borrowed(name) if !self.names_rules() => self.inline_rule = Some(name),
            name => self.heap = Some(push_rule(self.heap.take(), name)),
        }
        self
    }

    #[inline(always)]
    pub(crate) fn names_rules(&self) -> bool {
        self.inline_rule.is_some() || self.heap.as_ref().is_some_and(|heap| !heap.rules.is_empty())
    }

    pub(crate) fn iter_named_rules(&self) -> impl Iterator<Item = &str> + Clone {
        let others = self.heap.iter().flat_map(|heap| &heap.rules);
        self.inline_rule.into_iter().chain(others.map(|name| &**name))
    }

    /// Opens a [hold](super::decision::Decision::hold) that lasts for `duration`, up to 24 hours, so
    /// that the cost can be corrected later.
    pub fn hold_for(mut self, duration: Duration) -> Self {
        self.hold_duration = Some(duration);
        self
    }

    /// Requests the outcome of each limit, in [`Decision::limits`](super::decision::Decision::limits).
    #[inline(always)]
    pub fn detail(mut self, detail: bool) -> Self {
        self.has_detail = detail;
        self
    }

    /// With `true`, skips the rules that stand in for a file without a `rules` key.
    #[doc(hidden)]
    pub fn skip_fallback_rules(mut self, skips_fallback_rules: bool) -> Self {
        self.skips_fallback_rules = skips_fallback_rules;
        self
    }

    /// Returns a copy with a cost of 0 and no hold.
    #[doc(hidden)]
    pub fn to_peek(&self) -> Self {
        Self { cost: 0, hold_duration: None, ..self.clone() }
    }

    /// Returns whether the check costs 0 and requests no hold, so that it changes no counter.
    #[doc(hidden)]
    pub fn is_peek(&self) -> bool {
        self.cost == 0 && !self.asks_for_hold()
    }

    /// Returns whether the check requests a hold.
    #[doc(hidden)]
    pub fn asks_for_hold(&self) -> bool {
        self.hold_duration.is_some()
    }

    /// Returns the value of the attribute `name`.
    #[inline]
    pub fn get(&self, name: &str) -> Option<&str> {
        self.get_in_slot(Slot::from_name(name), name)
    }

    /// Like [`get`](Self::get), where `slot` is the slot of `name`.
    #[inline(always)]
    pub(crate) fn get_in_slot(&self, slot: Slot, name: &str) -> Option<&str> {
        match self.slots.get(slot as usize) {
            Some(None) => self.heap.as_ref()?.slots[slot as usize].as_deref(),
            Some(value) => *value,
            None => self.get_other(name),
        }
    }

    /// Like [`get_in_slot`](Self::get_in_slot), but a blank value counts as absent.
    #[inline(always)]
    pub(crate) fn get_non_blank(&self, slot: Slot, name: &str) -> Option<&str> {
        let value = self.get_in_slot(slot, name)?;
        // The first byte almost always decides, which avoids decoding.
        (value.as_bytes().first()?.is_ascii_graphic() || !is_blank(value)).then_some(value)
    }

    fn get_other(&self, name: &str) -> Option<&str> {
        self.iter_others().find(|(other, _)| is_same_name(other, name)).map(|(_, value)| value)
    }

    #[inline]
    fn iter_others(&self) -> impl Iterator<Item = (&str, &str)> {
        let others = self.heap.iter().flat_map(|heap| &heap.others);
        let inline_others = self.inline_others.iter().flatten().copied();
        inline_others.chain(others.map(|(name, value)| (&**name, &**value)))
    }

    /// Returns the name and value of every attribute.
    #[inline]
    pub fn attributes(&self) -> impl Iterator<Item = (&str, &str)> {
        let slots = Slot::NAMES.into_iter().filter_map(|name| Some((name, self.get(name)?)));
        slots.chain(self.iter_others())
    }
}

#[inline(never)]
fn set_owned(heap: Option<Box<Heap<'_>>>, slot: Slot, value: String) -> Box<Heap<'_>> {
    let mut heap = heap.unwrap_or_default();
    heap.slots[slot as usize] = Some(value);
    heap
}

#[inline(never)]
fn push_rule<'a>(heap: Option<Box<Heap<'a>>>, name: Cow<'a, str>) -> Box<Heap<'a>> {
    let mut heap = heap.unwrap_or_default();
    heap.rules.push(name);
    heap
}

/// Sets an attribute that has no slot, and also returns whether it had a value.
#[inline(never)]
fn set_other<'a>(
    mut inline: InlineOthers<'a>,
    mut heap: Option<Box<Heap<'a>>>,
    name: Cow<'a, str>,
    value: Cow<'a, str>,
) -> (InlineOthers<'a>, Option<Box<Heap<'a>>>, bool) {
    let mut others = heap.iter_mut().flat_map(|heap| &mut heap.others);
    if let Some((_, stored)) = others.find(|(other, _)| is_same_name(other, &name)) {
        *stored = value;
        return (inline, heap, true);
    }
    let is_same = |(other, _): &mut (&str, &str)| is_same_name(other, &name);
    let had_value = inline.iter_mut().any(|entry| entry.take_if(is_same).is_some());
    match (inline.iter_mut().find(|entry| entry.is_none()), name, value) {
        (Some(entry), Cow::Borrowed(name), Cow::Borrowed(value)) => *entry = Some((name, value)),
        (_, name, value) => heap.get_or_insert_default().others.push((name, value)),
    }
    (inline, heap, had_value)
}

#[cold]
fn is_blank(value: &str) -> bool {
    value.trim().is_empty()
}

#[inline]
fn is_same_name(left: &str, right: &str) -> bool {
    // Names rarely differ only in case, and the exact comparison is faster.
    left.len() == right.len() && (left == right || left.eq_ignore_ascii_case(right))
}

impl Default for Check<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// Omits the values, as any of them may be a secret.
impl fmt::Debug for Check<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Check")
            .field("attributes", &self.attributes().map(|(name, _)| name).collect::<Vec<_>>())
            .field("rules", &Vec::from_iter(self.iter_named_rules()))
            .field("cost", &self.cost)
            .finish()
    }
}
