//! The period boundaries of calendar quotas.

use std::cell::RefCell;
use std::ops::Range;

use jiff::civil::{DateTime, date};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use tidegate_limit::Calendar;

use super::Meter;
use crate::base::clock::Millis;

/// Midnight at the start of a Monday, a month and a year.
const DEFAULT_ANCHOR: DateTime = date(2001, 1, 1).at(0, 0, 0, 0);
const CACHE_SIZE: usize = 64;

/// The period that starts at the boundary nearest to some time.
struct Period {
    unit: Calendar,
    zone: TimeZone,
    renews: Option<Millis>,
    start_ms: u64,
    length_ms: u64,
    /// Times at which this boundary is known to be the nearest.
    validity: Range<u64>,
}

thread_local! {
    /// Calendar arithmetic takes longer than the rest of a decision.
    static CACHE: RefCell<[Option<Period>; CACHE_SIZE]> =
        const { RefCell::new([const { None }; CACHE_SIZE]) };
}

impl Meter {
    /// For a calendar quota, returns the meter that is right on both sides of the period boundary
    /// nearest to `now`. A store whose clock differs from this node's then still starts each period on
    /// time. `renews` is any boundary of the subject's own billing period.
    #[doc(hidden)]
    pub fn with_calendar_period(
        &self,
        zone: &TimeZone,
        renews: Option<Millis>,
        now: Millis,
    ) -> Self {
        let Some(unit) = self.quota.calendar() else { return *self };
        let hash = renews.map_or(0, |time| time.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32);
        CACHE.with_borrow_mut(|cache| {
            let is_match = |period: &Period| {
                (period.unit, period.renews) == (unit, renews)
                    && period.validity.contains(&now.0)
                    && period.zone == *zone
            };
            let period = match &mut cache[(hash as usize + unit as usize) % CACHE_SIZE] {
                Some(period) if is_match(period) => period,
                entry => entry.insert(compute_period(unit, zone, renews, now)),
            };
            self.with_quota(self.quota.with_window_start(period.start_ms, period.length_ms))
        })
    }
}

fn compute_period(unit: Calendar, zone: &TimeZone, renews: Option<Millis>, now: Millis) -> Period {
    let anchor =
        renews.and_then(|time| Timestamp::from_millisecond(time.min(Millis::LATEST).0 as i64).ok());
    let anchor = anchor.map_or(DEFAULT_ANCHOR, |timestamp| zone.to_datetime(timestamp));
    // Each boundary is computed from the anchor, so that the 31st returns after a shorter month.
    let get_boundary = |index: i64| {
        let span = match unit {
            Calendar::Day => Span::new().days(index),
            Calendar::Week => Span::new().weeks(index),
            Calendar::Month => Span::new().months(index),
            Calendar::Year => Span::new().years(index),
        };
        let timestamp = zone.to_timestamp(anchor.saturating_add(span));
        timestamp.expect("the year is one that a store can record").as_millisecond()
    };
    let now_ms = now.0 as i64;
    let anchor_ms = anchor.duration_since(date(1970, 1, 1).into()).as_millis() as i64;
    let mut index = (now_ms - anchor_ms).div_euclid(unit.mean_ms() as i64);
    let (mut start, mut end) = (get_boundary(index), get_boundary(index + 1));
    while start > now_ms {
        (index, start, end) = (index - 1, get_boundary(index - 1), start);
    }
    // A time zone can skip a whole day, and a boundary of 0 would mean that there is none.
    while start.midpoint(end) <= now_ms || start == end || start <= 0 {
        (index, start, end) = (index + 1, end, get_boundary(index + 2));
    }
    Period {
        unit,
        zone: zone.clone(),
        renews,
        start_ms: start as u64,
        length_ms: (end - start) as u64,
        validity: now.0..start.midpoint(end) as u64,
    }
}
