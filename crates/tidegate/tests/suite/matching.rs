//! Which rules match a check, and which counters it charges.

use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use tidegate::config::Reader;
use tidegate::{Observation, Observer, Reason};

use crate::fixture::{Fixture, StoreKind, check};
use crate::model::create_seeded_config;

/// Creates a fixture whose rules default to a global limit of one request per minute.
async fn create_fixture(yaml: &str) -> Fixture {
    Fixture::new(StoreKind::Memory, &format!("defaults: {{ by: global, limit: 1/1m }}\n{yaml}"))
        .await
}

#[tokio::test]
async fn path_patterns_match_normalized_paths() {
    for (pattern, matching, others) in [
        ("/", "/ // /. /a/..", "/a"),
        (
            "/login",
            "/login /login/ //login /./login /x/../login /%6Cogin /login?a=1 /LOGIN /login#x /login;x=1 /x/..;/login",
            "/%256Cogin /login2 /login/x",
        ),
        ("/login", "http://host/login /../login /x/%2e%2e/login login /login%2F", "/x?/../login"),
        ("/login/", "/login /login/", "/login/x"),
        ("/Café", "/café /CAF%C3%89", "/cafe"),
        ("/api/*", "/api/a /api/a.b/", "/api /api/a/b /apia"),
        ("/api/**", "/api /api/ /api/a/b /api/../other /other/../api/a", "/api-docs /"),
        ("/**/*.css", "/a.css /x/y/a.CSS", "/a.css/x /a.js?x=.css"),
        ("/a/**/b/**/c", "/a/b/c /a/x/b/b/y/c /a/b/c/c", "/a/c /a/b/c/d"),
        ("/v*/users/{id}", "/v1/users/7 /v/users/x", "/v1/users /v1/users/7/posts"),
        ("/files/{name}.json", "/files/a.json", "/files/.json /files/a.xml"),
        ("/v1/jobs:run", "/v1/jobs:run", "/v1/jobs"),
    ] {
        let fixture =
            create_fixture(&format!("rules: [{{ name: r, match: {{ path: '{pattern}' }} }}]"))
                .await;
        for (paths, expected) in [(matching, "r"), (others, "")] {
            for path in paths.split(' ') {
                assert_eq!(
                    fixture.list_rules(&format!("path={path}")).await,
                    expected,
                    "{pattern} and {path}"
                );
            }
        }
    }
}

#[tokio::test]
async fn attribute_patterns_match_normalized_values() {
    for (matching, matched, unmatched) in [
        ("{ key: '*/login*' }", "key=a/login/b", "key=a/LOGIN"),
        ("{ key: 'a*b*a' }", "key=aba", "key=aa"),
        ("{ key: 'a*a' }", "key=aa", "key=a"),
        ("{ key: '*' }", "key=x", "key= "),
        ("{ version: [1.10, 007, True] }", "version=1.10", "version=1.1"),
        ("{ version: [1.10, 007, True] }", "version=007", "version=7"),
        ("{ method: get }", "method=HEAD", "method=POST"),
        ("{ method: HEAD }", "method=head", "method=GET"),
        ("{ host: '*.Example.org' }", "host=API.example.org.:8443", "host=example.org"),
        ("{ Header.X-Tier: gold }", "header.x-TIER=gold", "header.x-tier=Gold"),
        (
            "{ header.user-agent: '*scrapy*' }",
            "header.user-agent=Scrapy/2.11",
            "header.user-agent=curl",
        ),
        ("{ lower(user): mallory }", "user= Mallory", "user=malloryx"),
        ("{ ip: [10.0.0.0/8, 192.0.2.7] }", "ip=::ffff:10.0.0.2", "ip=192.0.2.8"),
        ("{ ip: [10.0.0.0/8, '2001:db8::/32'] }", "ip=[2001:db8::1]:443", "ip=::a00:1"),
        ("{ ip: '::ffff:10.0.0.0/104' }", "ip=10.9.9.9", "ip=11.0.0.0"),
        ("{ user: a, tenant: t }", "user=a|tenant=t", "user=a"),
        ("{ param.id: me, path: '/users/{id}' }", "path=/users/me", "path=/users/7|param.id=me"),
    ] {
        let fixture = create_fixture(&format!("rules: [{{ name: r, match: {matching} }}]")).await;
        assert_eq!(
            [fixture.list_rules(matched).await, fixture.list_rules(unmatched).await],
            ["r", ""],
            "{matching}"
        );
    }
}

#[tokio::test]
async fn equivalent_checks_share_a_counter() {
    for (rule, checks, outcomes) in [
        (
            "by: ip",
            &["ip=198.51.100.7:50001", "ip=198.51.100.7:50002", "ip=198.51.100.70"][..],
            "+-+",
        ),
        ("by: ip", &["ip=1.11.1.1", "ip=11.1.1.1", "ip=1.101.0.1", "ip=1.11.0.1"], "++++"),
        (
            "by: ip",
            &["ip=2001:db8:1:2::1", "ip=[2001:DB8:1:3::9]:443", "ip=2001:db8:1:100::1:443"],
            "+-+",
        ),
        (
            "by: ip",
            &["ip=::ffff:192.0.2.1", "ip=::ffff:192.0.2.2", "ip=192.0.2.1", "ip=::ffff:c000:202"],
            "++--",
        ),
        ("by: ip", &["ip=64:ff9b::c000:203", "ip=64:ff9b::c000:204", "ip=fe80::1%eth0"], "+++"),
        ("by: ip", &["ip=fe80::1", "ip=[fe80::1%eth0]:443", "ip=[fe80::1%eth0]"], "+--"),
        ("by: user", &["user=aB3", "user=Ab3"], "++"),
        (
            "by: lower(user)",
            &["user=pat@example.org", "user=PAT@Example.org", "user= pat@example.org "],
            "+--",
        ),
        (
            "by: [tenant, user]",
            &["tenant=ab|user=c", "tenant=a|user=bc", "user=c|tenant=ab"],
            "++-",
        ),
        ("by: path", &["path=/a/b", "path=/a//b/?x=1", "path=/a/c"], "+-+"),
        ("by: method", &["method=GET", "method=head"], "+-"),
        (
            "by: user, missing: ip",
            &["ip=192.0.2.1", "ip=192.0.2.1|user= ", "ip=192.0.2.2", "user=192.0.2.1"],
            "+-++",
        ),
        ("by: user, missing: shared", &["ip=192.0.2.1", "ip=192.0.2.2", "user=a"], "+-+"),
        ("by: user, missing: skip", &["", "", "user=a", "user=a"], "+++-"),
        ("match: { path: '/users/{id}' }", &["path=/users/1", "path=/users/2"], "+-"),
        (
            "match: { path: '/users/{id}' }, by: param.id",
            &["path=/users/a", "path=/USERS/%61/", "path=/users/A"],
            "+-+",
        ),
        (
            "match: { path: '/**/É{Id}.json/*' }, by: param.Id",
            &["path=/éa.json/1", "path=/x/Éa.JSON/2", "path=/éb.json/1"],
            "+-+",
        ),
        (
            "match: { path: ['/a/{id}', /b] }, by: route",
            &[
                "path=/a/1|method=GET",
                "path=/a/2|method=HEAD",
                "path=/a/1|method=PUT",
                "path=/b|method=GET",
            ],
            "+-++",
        ),
        (
            "by: route",
            &["route=/a/{id}|method=GET", "route=/b|method=GET", "route=/b|method=GET"],
            "++-",
        ),
    ] {
        let fixture = create_fixture(&format!("rules: [{{ name: r, {rule} }}]")).await;
        assert_eq!(fixture.outcomes(checks).await, outcomes, "{rule}");
    }
    let fixture =
        create_fixture("identity: { ipv6_prefix: 64 }\nrules: [{ name: r, by: ip }]").await;
    let checks = ["ip=2001:db8:1:2::1", "ip=2001:DB8:1:2:ffff:0:0:9", "ip=2001:db8:1:3::1"];
    assert_eq!(fixture.outcomes(&checks).await, "+-+");
}

#[tokio::test]
async fn an_invalid_check_is_an_error_and_charges_nothing() {
    let fixture = create_fixture(
        "rules: [{ name: all }, { name: api, by: user }, { name: keyed, by: key, missing: ip }]",
    )
    .await;
    for (attributes, error) in [
        ("key=k", "rule `api` counts by the attribute `user`, which is missing or blank"),
        (
            "user=a",
            "rule `keyed` counts by the attribute `key` or else `ip`, which is missing or blank",
        ),
        ("user=a|ip=junk", "the attribute `ip` is not an IP address"),
        ("rule=all|rule=keyde", "unknown rule `keyde`; did you mean `keyed`?"),
    ] {
        assert_eq!(fixture.get_error(attributes).await, error);
    }
    assert!(fixture.decide("user=a|key=k").await.is_allowed());
}

#[tokio::test]
async fn exempt_and_except_need_both_forms_in_exact_case() {
    let entries = "[{ path: [/health/**, /**/*.css] }, { path: /plan, method: PUT }]";
    for yaml in [
        format!("exempt: {entries}\nrules: [{{ name: r }}]"),
        format!("rules: [{{ name: r, except: {entries} }}]"),
    ] {
        let fixture = create_fixture(&yaml).await;
        for exempt in
            ["/health", "/health/ready", "/health/ready/", "/a/b.css?v=1", "/plan|method=PUT"]
        {
            assert_eq!(fixture.list_rules(&format!("path={exempt}")).await, "", "{exempt}");
        }
        for limited in [
            "/health-report",
            "/health/../login",
            "/login/../health",
            "/login?x=/health/",
            "/HEALTH",
            "/api?x=.css",
            "/api;.css",
            "/plan|method=GET",
        ] {
            assert_eq!(fixture.list_rules(&format!("path={limited}")).await, "r", "{limited}");
        }
    }
}

#[tokio::test]
async fn deny_takes_precedence_unless_limiting_is_disabled() {
    let yaml = "exempt: [{ ip: 10.0.0.0/8 }]\ndeny: [{ user: mallory }, { path: /admin/** }]\nrules: [{ name: r }]";
    let (on, off) =
        (create_fixture(yaml).await, create_fixture(&format!("enabled: false\n{yaml}")).await);
    for denied in
        ["user=mallory|ip=10.0.0.1", "user=mallory|rule=r", "path=/x/../ADMIN", "path=/admin/../x"]
    {
        assert_eq!(on.decide(denied).await.reason(), Some(Reason::Denied), "{denied}");
        assert!(off.decide(denied).await.is_allowed());
    }
    assert_eq!(on.outcomes(&["ip=10.0.0.1", "ip=10.0.0.1", "", ""]).await, "+++-");
}

#[tokio::test]
async fn cors_preflights_are_exempt() {
    let fixture = create_fixture("rules: [{ name: r }]").await;
    let preflight =
        "method=OPTIONS|header.origin=https://a.example|header.access-control-request-method=POST";
    assert_eq!(fixture.list_rules(preflight).await, "");
    assert_eq!(fixture.list_rules("method=OPTIONS").await, "r");
    assert_eq!(fixture.list_rules(&preflight.replace("=OPTIONS", "=POST")).await, "r");
}

#[tokio::test]
async fn a_group_selects_one_rule_for_each_form_of_the_path() {
    let fixture = create_fixture(
        "rules:
          - { name: open, group: g, match: { path: /open/** }, limit: unlimited }
          - { name: login, group: g, match: { path: /login } }
          - { name: member, group: g, by: user, missing: skip }
          - { name: rest, group: g }
          - { name: all }
          - { name: named, match: by-name }",
    )
    .await;
    for (attributes, rules) in [
        ("path=/login", "login all"),
        ("path=/open/a", "all"),
        ("path=/open/../login", "login all"),
        ("path=/x/../open", "rest all"),
        ("path=//login", "login rest all"),
        ("path=/x|user=a", "member all"),
        ("path=/x", "rest all"),
        ("path=/x|rule=named|rule=login|rule=named", "named login"),
    ] {
        assert_eq!(fixture.list_rules(attributes).await, rules, "{attributes}");
    }
}

#[derive(Default)]
struct SubjectRecorder(Mutex<Vec<String>>);

impl Observer for SubjectRecorder {
    fn observe(&self, observation: &Observation<'_>) {
        self.0.lock().unwrap().extend(observation.rules().map(|rule| rule.subject()));
    }
}

#[tokio::test]
async fn observers_see_secrets_only_as_digests() {
    let yaml = "identity: { secrets: [key] }
defaults: { limit: 1/1m }
rules: [{ name: a, by: [user, key] }, { name: b, by: header.x-api-key }, { name: c, by: tenant, missing: ip }]";
    let subjects = Arc::new(SubjectRecorder::default());
    let gate = Reader::default()
        .yaml(yaml)
        .unwrap()
        .builder()
        .await
        .unwrap()
        .observer(subjects.clone())
        .build();
    let check = check("user=alice|key=abc|header.x-api-key=abc|ip=2001:db8::1");
    assert!(gate.check(&check).await.unwrap().is_allowed());
    let expected = [
        "alice, sha256:ba7816bf8f01cfea",
        "sha256:ba7816bf8f01cfea",
        "(unidentified) 2001:db8::/56",
    ];
    assert_eq!(*subjects.0.lock().unwrap(), expected);
    assert!(!format!("{check:?}").contains("abc"));
}

fn generate_paths(segments: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(segments), 1..4)
        .prop_map(|parts| format!("/{}", parts.join("/")))
}

fn generate_conditions() -> impl Strategy<Value = String> {
    let segments = &["aa", "AA", "bb", "a*", "*", "**", "{id}", "a%61", ""];
    prop_oneof![
        3 => generate_paths(segments).prop_map(|path| format!("path: '{path}'")),
        1 => (generate_paths(segments), generate_paths(segments)).prop_map(|(a, b)| format!("method: GET, path: ['{a}', '{b}']")),
        1 => "[ab*]{1,4}".prop_map(|key| format!("key: '{key}'")),
        1 => (0..4u8, 29..=32u8).prop_map(|(host, bits)| format!("ip: 10.0.0.{host}/{bits}")),
    ]
}

proptest! {
    #![proptest_config(create_seeded_config(100))]

    /// A policy with one rule does not use the index, so it gives the expected matches.
    #[test]
    fn the_index_finds_every_matching_rule(
        conditions in prop::collection::vec(generate_conditions(), 5..20),
        checks in prop::collection::vec((generate_paths(&["aa", "Aa", "bb", "ab", "..", "", "a%61"]), "[ab]{1,4}", 0..9u8), 30),
    ) {
        let rules: Vec<_> = conditions.iter().enumerate().map(|(index, condition)| format!("{{ name: r{index}, match: {{ {condition} }} }}")).collect();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let (combined, mut single_rule_fixtures) = (create_fixture(&format!("rules: [{}]", rules.join(", "))).await, Vec::new());
            for rule in &rules {
                single_rule_fixtures.push(create_fixture(&format!("rules: [{rule}]")).await);
            }
            for (path, key, host) in checks {
                let (attributes, mut expected) = (format!("path={path}|key={key}|ip=10.0.0.{host}|method=HEAD"), Vec::new());
                for fixture in &single_rule_fixtures {
                    expected.extend(Some(fixture.list_rules(&attributes).await).filter(|rule| !rule.is_empty()));
                }
                assert_eq!(combined.list_rules(&attributes).await, expected.join(" "), "{attributes}");
            }
        });
    }
}

#[tokio::test]
async fn all_of_20000_path_patterns_are_found() {
    let list_paths =
        |rule: usize| Vec::from_iter((0..1_000).map(|index| format!("/{rule}x{index}"))).join(", ");
    let rule = |index| format!("{{ name: r{index}, match: {{ path: [{}] }} }}", list_paths(index));
    let fixture =
        create_fixture(&format!("rules: [{}]", Vec::from_iter((0..20).map(rule)).join(", "))).await;
    for (rule, index) in
        (0..20).flat_map(|rule| (0..1_000).step_by(97).map(move |index| (rule, index)))
    {
        assert_eq!(
            fixture.list_rules(&format!("path=/{rule}x{index}|key=a|ip=10.0.0.1")).await,
            format!("r{rule}")
        );
    }
}
