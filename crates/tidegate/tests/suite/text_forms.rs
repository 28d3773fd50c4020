//! Values that people and systems write in more than one way.

use std::net::IpAddr;

use tidegate::config::Reader;
use tidegate::{Check, Gate};

#[test]
fn one_variable_holds_several_trusted_proxies() {
    let reader = Reader::default()
        .variables(|_| Some("10.0.0.0/8, 172.16.0.0/12,fd00::/8 192.0.2.7".into()));
    let policy = reader.yaml("identity: { trusted_proxies: '${PROXIES}' }").unwrap().policy;
    let find_client = |peer: &str| {
        policy.client_address(peer.parse().unwrap(), [("x-forwarded-for", "203.0.113.9")])
    };
    for peer in ["10.1.2.3", "172.20.0.1", "fd00::1", "192.0.2.7"] {
        assert_eq!(find_client(peer), IpAddr::from([203, 0, 113, 9]), "{peer}");
    }
    assert_eq!(find_client("192.0.2.8"), IpAddr::from([192, 0, 2, 8]));
}

#[tokio::test]
async fn lower_treats_composed_and_decomposed_letters_as_equal() {
    let rules = "deny: [{ lower(user): \"Zoe\u{308}\" }]
rules: [{ name: login, by: lower(user), limit: 1/1h }]";
    let gate = Gate::builder().policy(Reader::default().yaml(rules).unwrap().policy).build();
    for (user, expected) in [
        ("j\u{fc}rgen", true),
        ("ju\u{308}rgen", false),
        ("JU\u{308}RGEN", false),
        ("jurgen", true),
        ("\u{130}pek", true),
        ("I\u{307}pek", false),
        ("zo\u{eb}", false),
    ] {
        let decision = gate.check(&Check::new().with("user", user)).await.unwrap();
        assert_eq!(decision.is_allowed(), expected, "{}", user.escape_unicode());
    }
}
