//! A check that has the source of an attribute gets the same counters as a request through middleware.

use crate::fixture::{Fixture, StoreKind, check};

#[tokio::test]
async fn a_missing_attribute_is_taken_from_its_sources() {
    let rules = "
identity: { key: [bearer, header.x-api-key], plan: claim.roles }
deny: [{ bearer: revoked }]
rules: [{ name: api, by: key, missing: ip, limit: 1/1h, plans: { pro: 3/1h } }]";
    let node = Fixture::new(StoreKind::Memory, rules).await;
    for (attributes, expected) in [
        ("header.x-api-key=k1|ip=192.0.2.1", "+"),
        ("header.x-api-key=k2|ip=192.0.2.1", "+"),
        ("key=k1", "-"),
        ("bearer=k1|header.x-api-key=k3", "-"),
        ("header.authorization=bearer  k2", "-"),
        ("key=k4|header.x-api-key=k1", "+"),
        ("key=k5|header.authorization=Bearer revoked", "-"),
        ("ip=192.0.2.1", "+"),
    ] {
        assert_eq!(node.outcomes(&[attributes]).await, expected, "{attributes}");
    }

    let checks = ["bearer=k6|rule=api", "bearer=k7"]
        .map(|text| check(text).cost(3).with_list("claim.roles", ["a", "pro"]));
    assert!(node.gate.check_all(&checks).await.unwrap().is_allowed());
    assert_eq!(node.outcomes(&["key=k6|plan=pro", "key=k7|plan=pro"]).await, "--");
}
