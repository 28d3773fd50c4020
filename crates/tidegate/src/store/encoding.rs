//! The binary encoding of a counter.
//!
//! Format 1 is postcard's, in which integers and lengths are LEB128:
//!
//! ```text
//! version: one byte  time, used, extra
//! hits: count, then for each: milliseconds since the previous hit (or the epoch), cost
//! reservations: count, then for each: id, time, level
//! ```

use super::StoreError;
use crate::algorithm::{CounterAccess, OwnedCounter, Reservation, State};
use crate::clock::Millis;
use tidegate_limit::MAX_EXACT;

const VERSION: u8 = 1;

type Words = [u64; 3];
type Fields = (Words, Vec<[u64; 2]>, Vec<Words>);

pub fn encode(OwnedCounter { state, extended }: &OwnedCounter) -> Vec<u8> {
    let gaps = extended
        .log
        .charges()
        .scan(Millis(0), |last, (at, cost)| Some([at.since(std::mem::replace(last, at)), cost]));
    let reservations = extended.reservations.iter().flat_map(|list| &list.0);
    let reservations = reservations.map(|&Reservation { id, at, level }| [id, at.0, level]);
    let fields: Fields =
        ([state.at.0, state.used, state.extra], gaps.collect(), reservations.collect());
    postcard::to_vec(&(VERSION, fields)).expect("serializing to a vector cannot fail")
}

pub fn decode(bytes: &[u8]) -> Result<OwnedCounter, StoreError> {
    let counter = match bytes {
        [VERSION, rest @ ..] => postcard::take_from_bytes(rest).ok().and_then(build_counter),
        [version @ 2..=u8::MAX, ..] => {
            return Err(StoreError::not_run(format_args!(
                "a counter has format version {version}, which requires a newer Tidegate"
            )));
        }
        _ => None,
    };
    counter.ok_or_else(|| StoreError::not_run("a counter's bytes are corrupt"))
}

/// Serializes a counter as its encoded bytes, for `#[serde(with)]`.
pub mod counter {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::algorithm::OwnedCounter;

    pub fn serialize<S: Serializer>(
        counter: &OwnedCounter,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        super::encode(counter).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<OwnedCounter, D::Error> {
        super::decode(&Vec::deserialize(deserializer)?).map_err(Error::custom)
    }
}

/// Serializes a meter's id and quota, for `#[serde(with)]`. The layout is part of a hold id's format.
pub mod meter {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::store::Meter;
    use tidegate_limit::Quota;

    pub fn serialize<S: Serializer>(meter: &Meter, serializer: S) -> Result<S::Ok, S::Error> {
        (meter.id.to_le_bytes(), meter.quota.to_parts()).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Meter, D::Error> {
        let (id, parts) = Deserialize::deserialize(deserializer)?;
        let quota = Quota::from_parts(parts).ok_or_else(|| Error::custom("unknown algorithm"))?;
        Ok(Meter::from_id(u128::from_le_bytes(id), quota))
    }
}

/// Builds a counter from decoded fields, unless one is outside the range that the algorithms
/// assume.
fn build_counter(
    (([at, used, extra], hits, reservations), rest): (Fields, &[u8]),
) -> Option<OwnedCounter> {
    (rest.is_empty() && at <= Millis::LATEST.0 && used.max(extra) <= MAX_EXACT).then_some(())?;
    let mut counter =
        OwnedCounter { state: State { at: Millis(at), used, extra }, ..OwnedCounter::default() };
    let mut charged_at = 0u64;
    for [gap, cost] in hits {
        charged_at = charged_at.checked_add(gap).filter(|&time| time <= at)?;
        counter.extended.log.push(Millis(charged_at), u32::try_from(cost).ok()?.into());
    }
    for [id, at, level] in reservations {
        counter.reservations().0.push_back(Reservation { id, at: Millis(at), level });
    }
    Some(counter)
}
