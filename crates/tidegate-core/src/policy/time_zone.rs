//! Looks up a time zone, and suggests the IANA name for an offset or a city.

use jiff::tz::TimeZone;

use crate::base::error::Invalid;

pub fn parse_time_zone(name: &str) -> Result<TimeZone, Invalid> {
    let name = name.trim();
    TimeZone::get(name).map_err(|_| {
        let known = Vec::from_iter(jiff::tz::db().available().map(|zone| zone.to_string()));
        let uppercase = name.to_ascii_uppercase();
        let offset = uppercase.trim_start_matches("UTC").trim_start_matches("GMT").trim_start();
        if offset.starts_with(['+', '-', '\u{2212}']) {
            return create_offset_error(offset);
        }
        let city_suffix = format!("/{}", uppercase.replace(' ', "_"));
        let city = known.iter().find(|zone| zone.to_ascii_uppercase().ends_with(&city_suffix));
        let suggestion = match (city, &*uppercase) {
            (Some(zone), _) => zone,
            (_, "PST" | "PDT" | "PT") => "America/Los_Angeles",
            (_, "EDT" | "ET") => "America/New_York",
            (_, "CEST") => "Europe/Berlin",
            (_, "JST") => "Asia/Tokyo",
            // Abbreviations such as CST and IST name several zones.
            _ if name.len() <= 4 => {
                return Invalid::new("write a time zone's IANA name, such as `America/Chicago`");
            }
            _ => return Invalid::unknown("time zone", name, known.iter().map(String::as_str)),
        };
        let name = name.escape_debug();
        Invalid::new(format!("unknown time zone `{name}`; did you mean `{suggestion}`?"))
    })
}

fn create_offset_error(offset: &str) -> Invalid {
    let mut message =
        "a time zone is an IANA name such as `Asia/Shanghai`, not an offset".to_owned();
    let hours = offset.trim_end_matches(":00").replace('\u{2212}', "-").parse::<i16>();
    // `+0800` is hours and minutes.
    let hours = hours.map(|number| if number % 100 == 0 { number / 100 } else { number });
    if let Ok(hours @ -12..=14) = hours {
        message += &format!(
            "; for a fixed UTC{hours:+}, write `Etc/GMT{:+}`, whose sign is inverted",
            -hours
        );
    }
    Invalid::new(message)
}
