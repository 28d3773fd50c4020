//! Parsing and validation of the rules file.

use std::error::Error;
use std::io;

use tidegate::Algorithm;
use tidegate::config::{Config, ConfigErrorKind, Reader};
use tidegate::database::{DatabaseError, DatabaseErrorKind};

fn parse_config(text: &str) -> Result<Config, String> {
    let variable = |name: &str| match name {
        "LIMIT" => Some("7/1m".to_owned()),
        "EMPTY" => Some(String::new()),
        "SECRET" => Some("hunter two".to_owned()),
        _ => None,
    };
    Reader::default().variables(variable).yaml(text).map_err(|error| error.to_string())
}

fn list_limits(text: &str) -> Vec<String> {
    let describe = |rule: &tidegate::policy::Rule| format!("{} {}", rule.name(), rule.limit());
    parse_config(text).unwrap().policy.rules().iter().map(describe).collect()
}

#[test]
fn an_error_in_a_rule_has_its_position_cause_and_a_suggestion() {
    for (last_line, error) in [
        ("limt: 5/1m", "line 4, column 5: rule `api`: unknown key `limt`; did you mean `limit`?"),
        ("Limit: 5/1m", "line 4, column 5: rule `api`: unknown key `Limit`; did you mean `limit`?"),
        (
            "limit: 5/1horu",
            "line 4, column 12: rule `api`: limit: `5/1horu`: unknown unit `horu`; did you mean `hour`?",
        ),
        (
            "limit: [1/1s, 5/60]",
            "line 4, column 19: rule `api`: limit: `5/60`: the time needs a unit: ms, s, m, h, d or w",
        ),
        ("missing: ip", "line 2, column 5: rule `api`: `limit` is required, as in `limit: 100/1m`"),
    ] {
        assert_eq!(
            parse_config(&format!("rules:\n  - name: api\n    by: ip\n    {last_line}\n"))
                .unwrap_err(),
            error
        );
    }
}

#[test]
fn every_kind_of_error_is_described() {
    let rule = |keys: &str| {
        format!("defaults: {{ by: ip, limit: 1/1s }}\nrules: [{{ name: api, {keys} }}]")
    };
    for (text, cause) in [
        (rule("algorithm: sliding-log"), "did you mean `sliding-window-log`?"),
        (rule("algorithm: gcra"), "expected one of `token-bucket`, `leaky-bucket`"),
        (rule("algorithm: fixed-window, refill: interval"), "only a token-bucket has a `refill`"),
        (rule("missing: skipp"), "did you mean `skip`?"),
        (rule("match: byname"), "write `by-name`, or attributes"),
        (rule("match: "), "match: write `by-name`, or attributes"),
        (rule("match: { path: api/x }"), "must start with a slash, as in `/api/x`"),
        (rule("match: { path: /a**b }"), "`**` must be a whole segment"),
        (rule("match: { path: '/users/:id' }"), "write a parameter as `{id}`"),
        (rule("match: { path: '/users/{id' }"), "one `{name}`"),
        (rule("match: { path: '/a?b=1' }"), "`query.NAME`"),
        (rule("match: { path: /users/{id} }"), "quote a value"),
        (rule("match: { key: */login }"), "quote a value"),
        (rule("match: { path: [] }"), "nothing would match"),
        (rule("match: { user: '' }"), "a blank pattern"),
        (rule("match: { method: GET|POST }"), "as a list"),
        (rule("match: { ip: 10.0.0.* }"), "not an address, or a range"),
        (rule("match: { headers.x-a: b }"), "did you mean `header`?"),
        (rule("by: [global, ip]"), "`global` alone"),
        (rule("by: 'ip, user'"), "several as a list"),
        (rule("by: upper(user)"), "unknown function `upper`"),
        (rule("by: ip+user"), "several as a list"),
        (rule("match: { header: { x: y } }"), "`header.x-api-key`"),
        (rule("match: { path: /api/.* }"), "not regular expressions"),
        (rule("timezone: Europe/Berlim"), "did you mean `Europe/Berlin`?"),
        (rule("timezone: UTC+8"), "for a fixed UTC+8, write `Etc/GMT-8`"),
        (rule("timezone: 'GMT-05:00'"), "for a fixed UTC-5, write `Etc/GMT+5`"),
        (rule("timezone: '+05:30'"), "an IANA name such as `Asia/Shanghai`, not an offset"),
        (rule("timezone: New York"), "did you mean `America/New_York`?"),
        (rule("timezone: PST"), "did you mean `America/Los_Angeles`?"),
        (rule("timezone: IST"), "IANA name"),
        (rule("limit: 1,000/h"), "quote the value"),
        (rule("limit: [10/s, 1,000/h]"), "quote the limit"),
        (rule("match: { user: mallory\u{a0} }"), "ends with a no-break space"),
        (rule("match: { path: \u{200b}/login }"), "ends with a zero-width space"),
        (rule("by:\u{a0}user"), "line 2 has a no-break space"),
        ("rules:\n\u{a0}\u{a0}- name: a".into(), "line 2 has a no-break space"),
        ("rules:\n  -\u{a0}name: a".into(), "line 2 has a no-break space"),
        ("enabled:\u{a0}true".into(), "line 1 has a no-break space"),
        ("apiVersion: v1\nkind: ConfigMap\ndata: {}".into(), "for a ConfigMap, pass the text"),
        ("identity: { trusted_proxies: 10.0.0.0 255.0.0.0 }".into(), "instead of a netmask"),
        ("identity: { trusted_proxies: 10.0.0.1 - 10.0.0.9 }".into(), "`-` is not an address"),
        (rule("charge_on: [401, failed]"), "an HTTP status such as `401`"),
        (rule("charge_on: []"), "nothing would ever be charged"),
        (rule("ban: { after: 3/10m }"), "for: [1m, 10m, 1h]"),
        (rule("ban: { after: 3/2s, for: 1m }"), "can never be reached"),
        (rule("ban: { after: 3/day, for: 1m }"), "such as `3/10m`"),
        (rule("ban: { after: 3/10m, for: [1m, 10] }"), "needs a unit"),
        (rule("limit: [1 concurrent, 2 concurrent]"), "keep the stricter one"),
        (rule("audit: everything"), "expected one of `refusals`, `all`, `off`"),
        (rule("burst: 5"), "part of the limit"),
        (rule("on_failure: deny"), "expected one of `local`, `allow`, `refuse`"),
        ("store: { timeout: 500 }".into(), "needs a unit"),
        ("store: { prefix: '{a}' }".into(), "no space or brace"),
        ("store: { breaker: { failures: 0 } }".into(), "at least 1"),
        (rule("cost: -1"), "non-negative integer"),
        (rule("shadow: maybe"), "shadow: unknown choice `maybe`"),
        (rule("limit: []"), "write `unlimited`"),
        (rule("limit: [unlimited, 1/1s]"), "cannot be stacked"),
        (rule("limit: [1/1m, 2/60s]"), "have the same period"),
        (rule("plans: { pro: 1/1s, PRO: 2/1s }"), "listed twice"),
        (rule("plans: { pro: 100 }"), "plan `pro`: `100`"),
        (rule("limit: 1/1s, limit: 2/1s"), "duplicate"),
        (rule("}, { name: api"), "two rules are called `api`"),
        (rule("}, { group: g"), "rule 2: `name` is required"),
        ("rules: [{ name: a, limit: 1/1s }]".into(), "`by` is required"),
        ("rules:".into(), "write `rules: []`"),
        ("rules: { name: a }".into(), "expected a list"),
        ("rule: []".into(), "did you mean `rules`?"),
        ("- name: a".into(), "expected keys and values, found a list"),
        ("defaults: { name: a }".into(), "defaults: unknown key `name`"),
        ("exempt: [{}]".into(), "an entry names attributes"),
        ("exempt: [/health]".into(), "an entry names attributes"),
        ("store: { max_keys: 0 }".into(), "max_keys must be from 1"),
        ("identity: { ipv6_prefix: 129 }".into(), "from 1 to 128"),
        ("server: { listen: 8080 }".into(), "such as `127.0.0.1:8080`"),
        ("server: { clients: { tokens: ['${EMPTY}'] } }".into(), "not empty"),
        ("enabled: ${UNSET}".into(), "UNSET is not set"),
        ("enabled: ${A:=b}".into(), "`${NAME:-default}`"),
        ("rules:\n\t- name: a".into(), "indent with spaces"),
    ] {
        let error = parse_config(&text).map(drop).expect_err(&text);
        assert!(error.starts_with("line ") && error.contains(cause), "{text}\n{error}");
    }
}

#[test]
fn no_error_quotes_a_variable_under_any_key() {
    const FILE: &str = "
enabled: 'true'
store: { url: 'memory', prefix: 'p', timeout: '1s', on_failure: 'local', max_keys: '50',
  breaker: { failures: '5', recovery: '5s' } }
database: 'sqlite://a'
audit: { retention: '1d', refusal_retention: '1d', max_refusals: '5', max_spool_mib: '5' }
identity: { trusted_proxies: ['10.0.0.0/8'], ip_header: 'a', ipv6_prefix: '56', user: 'header.a',
  secrets: ['key'], jwt: { jwks_url: 'http://localhost', issuer: 'a', audience: 'b',
    algorithm: 'RS256', required: 'true' } }
response: { headers: ['ietf'] }
telemetry: { otlp_endpoint: 'http://localhost', otlp_protocol: 'grpc' }
server: { listen: '127.0.0.1:1', clients: { tokens: ['a'], networks: '::1' }, envoy: { listen: '[::1]:2' } }
exempt: [{ path: ['/a', '/b'] }]
deny: [{ ip: '::1' }]
defaults: { missing: 'ip' }
rules:
  - { name: 'a', by: ['ip', 'user'], limit: ['1/1s', '2/day'], algorithm: 'token-bucket', refill: 'greedy',
      match: { path: '/a' }, except: { ip: '::1' }, plans: { pro: '5/1s' }, cost: 'tokens', group: 'g',
      engine: 'shared', shadow: 'false', audit: 'off', charge_on: ['401'], timezone: 'UTC',
      ban: { after: '3/1m', for: ['1m'], forget: '1h' } }";
    const VALUES: [&str; 6] =
        ["Hunter", "5/1hunter", "/a\nhunter?{**", "hunter, (2)", "hunters.x", "987654321987654321"];
    let reader =
        Reader::default().variables(|name| Some(VALUES[name.parse::<usize>().ok()?].into()));
    assert!(reader.yaml(FILE).is_ok());
    let pieces = Vec::from_iter(FILE.split('\''));
    let mut error_count = 0;
    for (index, number) in
        (1..pieces.len()).step_by(2).flat_map(|index| (0..6).map(move |number| (index, number)))
    {
        let mut pieces = pieces.clone();
        let variable = format!("${{{number}}}");
        pieces[index] = &variable;
        let Err(error) = reader.yaml(&pieces.join("'")) else { continue };
        let error = error.to_string().to_lowercase();
        assert!(!error.contains("unter") && !error.contains("87654"), "{error}");
        assert!(error.contains(&variable), "{error}");
        error_count += 1;
    }
    assert!(error_count > 200, "{error_count}");

    for (rules, expected) in [
        ("{ name: '${0}' }", "rule `${0}`: `by` is required"),
        ("&a { name: '${0}', by: ip, limit: 1/1s }, *a", "two rules are called `${0}`"),
        ("{ name: a, by: ip, limit: '${UNSET:-5/60}' }", "`5/60`: the time needs a unit"),
    ] {
        let error = reader.yaml(&format!("rules: [{rules}]")).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}

#[test]
fn no_error_quotes_a_token() {
    for tokens in ["['${SECRET}']", "['hunter two']", "[hunter", "{ hunter: 2 }"] {
        let error =
            parse_config(&format!("server:\n  clients:\n    tokens: {tokens}")).unwrap_err();
        assert!(!error.contains("hunter"), "{error}");
    }
    assert!(
        !format!("{:?}", parse_config("server: { clients: { tokens: [hunter] } }"))
            .contains("hunter")
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "rules:\n  - name: 404\n    by: ip\n    limit: 5/1m\n    algorithm: fixed-window\n";
    for text in [
        clean.to_owned(),
        format!("\u{feff}{clean}"),
        format!("# é\n{}", clean.replace('\n', "\r\n")),
        format!("---\n\n{}", clean.replace('\n', "  \n\n")),
        clean.replace("fixed-window", "Fixed_Window").replace("ip", "IP"),
        "{\n\t\"rules\": [{\"name\":404,\"by\":\"ip\",\"limit\":\"5/1m\",\"algorithm\":\"fixed-window\"}]\n}".into(),
        "defaults: &all { by: ip, algorithm: fixed-window }\nrules: [{ <<: *all, name: 404, limit: 5/1m }]".into(),
    ] {
        assert_eq!(list_limits(&text), ["404 5/1m"], "{text}");
        let policy = parse_config(&text).unwrap().policy;
        assert_eq!(policy.rules()[0].limit().quotas()[0].algorithm(), Algorithm::FixedWindow);
        assert_eq!(policy.attributes(), ["ip"]);
    }
}

#[test]
fn values_read_the_environment() {
    let rules = "defaults: { by: ip }\nrules:
      - name: a-${UNSET:-b}-${EMPTY:-c}${EMPTY}-$${LIMIT}
        limit: ${LIMIT:-1/1s}
      - { name: quoted, limit: \"${LIMIT}\" }";
    assert_eq!(list_limits(rules), ["a-b-c-${LIMIT} 7/1m", "quoted 7/1m"]);
    assert_eq!(parse_config("store:\n  max_keys: ${UNSET:-50}").unwrap().store.max_keys, 50);
}

#[test]
fn fallback_rules_apply_only_if_the_key_is_absent() {
    let reader = Reader::default().fallback_rules("rules: [{ name: a, by: ip, limit: 1/1s }]");
    let count = |text| reader.yaml(text).unwrap().policy.rules().len();
    assert_eq!(["", "enabled: true", "rules: []"].map(count), [1, 1, 0]);
}

#[tokio::test]
async fn errors_have_a_kind_and_a_source_that_shows_no_variable() {
    let directory = tempfile::tempdir().unwrap();
    let error = Reader::default().file(directory.path().join("absent.yaml")).unwrap_err();
    let io_error = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    assert_eq!(error.kind(), ConfigErrorKind::Read);
    assert_eq!(io_error.map(io::Error::kind), Some(io::ErrorKind::NotFound));
    assert_eq!(Reader::default().yaml("rules: 1").unwrap_err().kind(), ConfigErrorKind::Invalid);

    let reader = Reader::default().variables(|_| Some("hunter".to_owned()));
    for (file_name, has_io_source) in [("db", true), ("${SECRET}", false)] {
        let config =
            reader.yaml(&format!("database: sqlite:///dev/null/data/{file_name}")).unwrap();
        let error = config.builder().await.unwrap_err();
        let source = error.source().unwrap().downcast_ref::<DatabaseError>().unwrap();
        assert_eq!(error.kind(), ConfigErrorKind::Setup);
        assert_eq!(source.kind(), DatabaseErrorKind::Invalid);
        assert_eq!(source.source().is_some(), has_io_source);
        assert!(!source.to_string().contains("hunter"), "{source}");
    }
}

#[test]
fn oversized_files_are_refused() {
    assert!(parse_config(&"#".repeat((16 << 20) + 1)).unwrap_err().contains("at most 16 MiB"));
    assert!(parse_config(&format!("deny: {}", "[".repeat(100_000))).is_err());
    let doubled = |level: u32| format!("a{0}: &a{0} [*a{level}, *a{level}]\n", level + 1);
    let error = parse_config(&format!("a0: &a0 x\n{}", String::from_iter((0..60).map(doubled))))
        .unwrap_err();
    assert!(error.contains("too complex"), "{error}");
}
