//! Parses JSON into a [`Check`] that borrows from it. Errors name the invalid field.

use std::borrow::Cow;
use std::fmt;
use std::mem::take;
use std::time::Duration;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use tidegate::{Check, Invalid, parse_period};
use utoipa::ToSchema;

pub const MAX_BODY_BYTES: usize = 1 << 20;
pub const MAX_BATCH: usize = 1_000;
pub const MAX_ATTRIBUTES: usize = 64;
pub const MAX_VALUE_BYTES: usize = 8 << 10;
const FIELDS: [&str; 6] = ["key", "attributes", "cost", "rule", "holdFor", "detail"];

/// Additional fields in the same object as those of a check.
pub trait ExtraFields<'a> {
    const NAMES: &'static [&'static str];

    /// Reads the value of the field `name`.
    fn read_field<M: MapAccess<'a>>(&mut self, name: &str, map: &mut M) -> Result<(), M::Error>;
}

impl<'a> ExtraFields<'a> for () {
    const NAMES: &'static [&'static str] = &[];

    fn read_field<M: MapAccess<'a>>(&mut self, _: &str, _: &mut M) -> Result<(), M::Error> {
        Ok(())
    }
}

#[inline]
pub fn read_check(body: &[u8]) -> Result<Check<'_>, String> {
    read_check_with(body, &mut ())
}

#[inline]
pub fn read_check_with<'a>(
    body: &'a [u8],
    extra: &mut impl ExtraFields<'a>,
) -> Result<Check<'a>, String> {
    let mut check = Check::new();
    parse_json(body, VisitorSeed(CheckVisitor(&mut check, extra)))?;
    Ok(check)
}

pub fn read_batch(body: &[u8]) -> Result<Vec<Check<'_>>, String> {
    parse_json(body, VisitorSeed(BatchVisitor))
}

/// Parses a JSON object into a type that derives `Deserialize`.
pub fn read_fields<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, String> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // serde would accept an array as the fields in order.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err("expected a JSON object".into());
    }
    serde_json::from_slice(body).map_err(|error| {
        // Tracking the path slows parsing, so it is done only after an error.
        let json = &mut serde_json::Deserializer::from_slice(body);
        match serde_path_to_error::deserialize::<_, T>(json) {
            Err(path_error) if error.is_data() && path_error.path().iter().len() > 0 => {
                format!("`{}`: {error}", path_error.path())
            }
            _ => error.to_string(),
        }
    })
}

fn parse_json<'a, S: DeserializeSeed<'a>>(body: &'a [u8], seed: S) -> Result<S::Value, String> {
    let text =
        str::from_utf8(body).map_err(|_| "the JSON is not UTF-8")?.trim_start_matches('\u{feff}');
    let mut json = serde_json::Deserializer::from_str(text);
    seed.deserialize(&mut json).and_then(|value| json.end().map(|()| value)).map_err(|error| {
        // A field's error replaces the parser's, so the text is parsed again to detect a syntax
        // error.
        match serde_json::from_str::<IgnoredAny>(text) {
            Err(syntax) => format!(r#"expected JSON such as {{"key": "alice"}}: {syntax}"#),
            Ok(_) => {
                let message = error.to_string();
                message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).to_owned()
            }
        }
    })
}

/// Adapts a visitor to `DeserializeSeed`.
struct VisitorSeed<V>(V);

impl<'a, V: Visitor<'a>> DeserializeSeed<'a> for VisitorSeed<V> {
    type Value = V::Value;

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<V::Value, D::Error> {
        json.deserialize_any(self.0)
    }
}

/// A string. An integer or a boolean is converted to text.
pub struct Text<'a>(pub Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Text<'a> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(TextVisitor).map(Text)
    }
}

struct TextVisitor;

impl<'a> Visitor<'a> for TextVisitor {
    type Value = Cow<'a, str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Self::Value, E> {
        Ok(text.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.to_owned().into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Self::Value, E> {
        to_integer(number)
            .map(|number| number.to_string().into())
            .ok_or_else(|| E::custom("a fraction"))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Self::Value, E> {
        Ok(flag.to_string().into())
    }
}

/// Converts an integral float. JSON does not distinguish `1.0` from `1`, and Python writes the
/// former.
fn to_integer(number: f64) -> Option<u64> {
    (number.fract() == 0.0 && (0.0..=9e15).contains(&number)).then_some(number as u64)
}

pub fn parse_hold_for(text: &str) -> Result<Duration, String> {
    parse_period(text).map(Duration::from_millis).map_err(|cause| format!("`holdFor`: {cause}"))
}

pub struct Status(pub u16);

impl<'a> Deserialize<'a> for Status {
    fn deserialize<D: Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
        let status =
            Text::deserialize(json)?.0.parse().ok().filter(|status| (100..600).contains(status));
        status.map(Self).ok_or_else(|| Error::custom("expected an HTTP status, from 100 to 599"))
    }
}

pub struct Cost(pub u64);

impl<'a> Deserialize<'a> for Cost {
    fn deserialize<D: Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
        let number = serde_json::Number::deserialize(json)?;
        number
            .as_u64()
            .or_else(|| to_integer(number.as_f64()?))
            .map(Cost)
            .ok_or_else(|| Error::custom("expected an integer, 0 or more"))
    }
}

/// A string or a list of strings.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum OneOrMore {
    One(String),
    Many(Vec<String>),
}

impl From<OneOrMore> for Vec<String> {
    fn from(texts: OneOrMore) -> Self {
        match texts {
            OneOrMore::One(text) => vec![text],
            OneOrMore::Many(texts) => texts,
        }
    }
}

impl From<Vec<String>> for OneOrMore {
    fn from(texts: Vec<String>) -> Self {
        <[_; 1]>::try_from(texts).map_or_else(Self::Many, |[text]| Self::One(text))
    }
}

/// Reads a field's value. `null` is equivalent to an absent field.
pub fn read_value<'a, T: Deserialize<'a>, M: MapAccess<'a>>(
    map: &mut M,
    name: &str,
    expected: &str,
) -> Result<Option<T>, M::Error> {
    map.next_value().map_err(|_| Error::custom(format_args!("`{name}` must be {expected}")))
}

/// The value of an attribute that [may be a list](may_be_list).
#[derive(Deserialize)]
#[serde(untagged)]
enum TextOrList<'a> {
    Text(#[serde(borrow)] Text<'a>),
    List(#[serde(borrow)] Vec<Text<'a>>),
}

impl<'a> TextOrList<'a> {
    /// Returns the length of the text. A list's includes a separator for each member.
    fn count_bytes(&self) -> usize {
        match self {
            Self::Text(Text(text)) => text.len(),
            Self::List(members) => members.iter().map(|Text(text)| text.len() + 1).sum(),
        }
    }

    /// Sets the attribute `name` of `check`, and returns whether it already had a value.
    fn add_to(self, check: &mut Check<'a>, name: Cow<'a, str>) -> bool {
        match self {
            Self::Text(Text(text)) => check.set(name, text),
            Self::List(members) => {
                let had_value = check.get(&name).is_some();
                check.set_list(name, members.into_iter().map(|Text(text)| text.into()).collect());
                had_value
            }
        }
    }
}

/// Returns whether the attribute `name` is a claim or the plan. A list is invalid for any other.
fn may_be_list(name: &str) -> bool {
    name.eq_ignore_ascii_case("plan")
        || name.get(.."claim.".len()).is_some_and(|family| family.eq_ignore_ascii_case("claim."))
}

fn read_attribute<'a, M: MapAccess<'a>>(
    map: &mut M,
    name: Cow<'a, str>,
    check: &mut Check<'a>,
) -> Result<(), M::Error> {
    if name.len() > MAX_VALUE_BYTES {
        return Err(Error::custom("an attribute's name may be at most 8 KiB"));
    }
    let value = if may_be_list(&name) {
        read_value(map, &name, "text or an integer, or a list of them")?
    } else {
        read_value(map, &name, "text or an integer")?.map(TextOrList::Text)
    };
    let Some(value) = value else { return Ok(()) };
    let message = if value.count_bytes() > MAX_VALUE_BYTES {
        "may be at most 8 KiB"
    } else if check.get_list(&name).is_some() || value.add_to(check, name.clone()) {
        "is given twice"
    } else if check.attributes().count() + check.iter_lists().count() > MAX_ATTRIBUTES {
        "exceeds the limit: a check may have at most 64 `attributes`"
    } else {
        return Ok(());
    };
    Err(Error::custom(format_args!("`{name}` {message}")))
}

struct AttributesVisitor<'c, 'a>(&'c mut Check<'a>);

impl<'a> Visitor<'a> for AttributesVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"`attributes` to be an object such as {"user": "alice"}"#)
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(Text(name)) = map.next_key()? {
            read_attribute(&mut map, name, self.0)?;
        }
        Ok(())
    }
}

/// Fills the check by reference, because the parser would move a returned check six times.
struct CheckVisitor<'c, 'a, Extra>(&'c mut Check<'a>, &'c mut Extra);

impl<'a, Extra: ExtraFields<'a>> Visitor<'a> for CheckVisitor<'_, 'a, Extra> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"an object such as {"key": "alice"}"#)
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let known = || FIELDS.iter().chain(Extra::NAMES).copied();
        let Self(check, extra) = self;
        let mut seen = 0u32;
        while let Some(Text(name)) = map.next_key()? {
            let Some(field) = known().position(|field| field == name) else {
                let unknown = Invalid::unknown("field", &name, known());
                return Err(Error::custom(format_args!(
                    "{unknown} (an attribute goes inside `attributes`)"
                )));
            };
            if seen & 1 << field != 0 {
                return Err(Error::custom(format_args!("`{name}` is given twice")));
            }
            seen |= 1 << field;
            match &*name {
                "key" => read_attribute(&mut map, name, check)?,
                "attributes" => map.next_value_seed(VisitorSeed(AttributesVisitor(check)))?,
                "cost" => {
                    let cost = read_value(&mut map, &name, "an integer, 0 or more")?;
                    *check = take(check).cost(cost.map_or(1, |Cost(cost)| cost));
                }
                "detail" => {
                    let detail = read_value(&mut map, &name, "true or false")?;
                    *check = take(check).detail(detail.unwrap_or(false));
                }
                "holdFor" => {
                    if let Some(Text(duration)) =
                        read_value(&mut map, &name, "a duration such as `30s`")?
                    {
                        let duration = parse_hold_for(&duration).map_err(Error::custom)?;
                        *check = take(check).hold_for(duration);
                    }
                }
                "rule" => match read_value(&mut map, &name, "a name or a list of names")? {
                    None => {}
                    Some(OneOrMore::One(rule)) => *check = take(check).rule(rule),
                    Some(OneOrMore::Many(rules)) if (1..=MAX_ATTRIBUTES).contains(&rules.len()) => {
                        *check = rules.into_iter().fold(take(check), Check::rule);
                    }
                    Some(OneOrMore::Many(_)) => {
                        return Err(Error::custom("`rule` must list 1 to 64 names"));
                    }
                },
                _ => extra.read_field(&name, &mut map)?,
            }
        }
        Ok(())
    }
}

struct BatchVisitor;

impl<'a> Visitor<'a> for BatchVisitor {
    type Value = Vec<Check<'a>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with a list called `checks`")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut checks = None;
        while let Some(Text(name)) = map.next_key()? {
            if name != "checks" {
                return Err(Error::custom(Invalid::unknown("field", &name, ["checks"])));
            }
            if checks.replace(map.next_value_seed(VisitorSeed(CheckListVisitor))?).is_some() {
                return Err(Error::custom("`checks` is given twice"));
            }
        }
        checks.ok_or_else(|| Error::custom("`checks` is required"))
    }
}

struct CheckListVisitor;

impl<'a> Visitor<'a> for CheckListVisitor {
    type Value = Vec<Check<'a>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("`checks` to be a list")
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut items: S) -> Result<Self::Value, S::Error> {
        let mut checks = Vec::with_capacity(128);
        for index in 0..=MAX_BATCH {
            let fields = CheckVisitor(checks.push_mut(Check::new()), &mut ());
            let element = (items.next_element_seed(VisitorSeed(fields)))
                .map_err(|error| Error::custom(format_args!("checks[{index}]: {error}")))?;
            if element.is_none() {
                checks.pop();
                return Ok(checks);
            }
        }
        Err(Error::custom("`checks` may contain at most 1000 checks"))
    }
}
