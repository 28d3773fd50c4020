//! Parsing a line of an access log returns the fields that were written, and no text causes a
//! panic.
#![cfg_attr(fuzzing, no_main)]

// The server is not a library.
#[path = "../../../crates/tidegate-server/src/replay/formats/mod.rs"]
#[expect(dead_code, reason = "the replay reads further fields")]
mod formats;

use arbitrary::{Result, Unstructured};
use formats::{Client, Content, Entry, LineParser};
use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};
use tidegate_fuzz::{generate_text, target};

const FIELD_DICTIONARY: &str = "192.0.2.1| - - |[17/May/2015:10:05:03 +0000]| \"GET /|\" |\"|\\|\\x|[|]| |?q=|é|\
                           [17/May/2015:10:05:| +0000] \"";
const LINE_DICTIONARY: &str = "192.0.2.1|:443|, | - - |[17/May/2015:10:05:03 +0000]| \"GET /|\" |\"|\\|[|]| |\t|é|\
                          http://|2030-01-31T12:00:00Z| stdout P | stdout F |<134>|Jan 31 12:00:00 |: |\
                          #Fields: date time cs-uri-stem|{\"log\":\"|{\"remote_addr\":\"|\"}|\
                          $remote_addr|$time_local|$request|$host|${msec}";
const WRAPPERS: [&str; 5] = [
    "",
    "web-1  | ",
    "2030-01-31T12:00:00Z stdout F ",
    "Jan  3 12:00:00 web nginx[7]: ",
    "<134>1 2030-01-31T12:00:00Z web nginx 7 - - ",
];

target!(fuzz_log_line);

fn fuzz_log_line(input: &mut Unstructured<'_>) -> Result<()> {
    let create_parser = |format| LineParser::new(format, true, |_| Err(String::new()));
    let mut round_trip_parser = create_parser(None);
    let mut parser = create_parser(generate_text(input, LINE_DICTIONARY)?.parse().ok());
    while !input.is_empty() {
        if input.arbitrary()? {
            assert_round_trip(input, &mut round_trip_parser)?;
            continue;
        }
        let line = generate_text(input, LINE_DICTIONARY)?;
        if let Ok(Some(Entry { content: Content::Request(request), .. })) = parser.parse(&line) {
            let target = request.target();
            assert!(
                target.is_empty() || target.starts_with(['/', '*']) || target.contains(':'),
                "{line:?}"
            );
        }
    }
    Ok(())
}

fn assert_round_trip(input: &mut Unstructured<'_>, parser: &mut LineParser) -> Result<()> {
    let is_apache = input.arbitrary()?;
    let status = input.int_in_range(100..=599)?;
    let time = Timestamp::from_second(input.arbitrary::<u32>()?.into()).unwrap();
    let zone = Offset::from_seconds(input.int_in_range(-48..=56)? * 900).unwrap();
    let local =
        time.to_zoned_datetime(TimeZone::fixed(zone)).strftime("%d/%b/%Y:%H:%M:%S %z").to_string();
    let virtual_host = *input.choose(&["", "example.com:443 "])?;
    let ip = *input.choose(&["192.0.2.1", "2001:db8::1"])?;
    let wrapper = *input.choose(&WRAPPERS)?;
    let path = format!("/{}", generate_text(input, FIELD_DICTIONARY)?.replace(' ', ""));
    let user = format!("a{}z", generate_text(input, FIELD_DICTIONARY)?.replace(' ', ""));
    let agent = format!("a{}", generate_text(input, FIELD_DICTIONARY)?);
    let [user, target, agent] = [&user, &path, &agent].map(|field| escape(field, is_apache));
    let line = format!(
        r#"{wrapper}{virtual_host}{ip} - {user} [{local}] "PUT {target} HTTP/1.1" {status} 5 "-" "{agent}""#
    );

    let Ok(Some(Entry { time_ms, content: Content::Request(request) })) = parser.parse(&line)
    else {
        panic!("{line}");
    };
    assert_eq!((time_ms, request.status), (time.as_millisecond(), Some(status)), "{line}");
    assert!(matches!(request.client, Client::Peer(peer) if peer.to_string() == ip), "{line}");
    let get_header = |name| request.iter_values("header.", name).next().unwrap_or_default();
    assert_eq!(
        [request.host(), request.user(), request.method(), request.target()],
        [virtual_host.trim(), &user, "PUT", &target],
        "{line}"
    );
    assert_eq!(["referer", "user-agent"].map(get_header), ["", &agent], "{line}");
    Ok(())
}

/// Escapes `text` as Apache does if `is_apache`, and otherwise as nginx does.
fn escape(text: &str, is_apache: bool) -> String {
    let escape = |byte| match byte {
        b'"' | b'\\' if is_apache => format!("\\{}", char::from(byte)),
        b'"' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02X}"),
        _ => char::from(byte).into(),
    };
    text.bytes().map(escape).collect()
}
