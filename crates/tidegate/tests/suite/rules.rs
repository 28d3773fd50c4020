//! Several rules in one decision, on every store.

use tidegate::Reason;

use crate::fixture::{Fixture, StoreKind, check, on_every_store, retry_ms};

on_every_store!(
    a_refusal_charges_no_other_rule,
    each_rule_has_its_own_counters,
    the_decision_describes_the_tightest_or_longest_refusing_limit,
    plans_share_their_usage,
    costs_come_from_the_check_a_constant_or_an_attribute,
    a_shadow_rule_only_reports,
    several_checks_make_one_decision_or_one_each,
    a_reload_refills_nothing,
    a_reset_clears_only_one_subject,
    local_and_shared_limits_make_one_decision,
    any_string_is_a_valid_key,
);

async fn create_window_fixture(kind: StoreKind, rules: &str) -> Fixture {
    Fixture::new(
        kind,
        &format!("defaults: {{ algorithm: fixed-window, by: user }}\nrules: [{rules}]"),
    )
    .await
}

async fn a_refusal_charges_no_other_rule(kind: StoreKind) {
    let (tenant, user) =
        ("{ name: tenant, by: tenant, limit: 10/1m }", "{ name: user, limit: 3/1m }");
    for rules in [format!("{tenant}, {user}"), format!("{user}, {tenant}")] {
        let fixture = create_window_fixture(kind, &rules).await;
        assert_eq!(fixture.outcomes(&["tenant=t|user=a"; 50]).await.matches('+').count(), 3);
        for (user, outcomes) in [("b", "+++"), ("c", "+++"), ("d", "+--")] {
            assert_eq!(fixture.outcomes(&[&*format!("tenant=t|user={user}"); 3]).await, outcomes);
        }
        assert_eq!(fixture.decide("user=d|rule=user|cost=0").await.remaining(), 2);
    }
}

async fn each_rule_has_its_own_counters(kind: StoreKind) {
    let fixture = create_window_fixture(
        kind,
        "{ name: short, limit: 2/1m }, { name: same-period, limit: 4/1m }, { name: long, limit: 5/1h }",
    )
    .await;
    assert_eq!(fixture.outcomes(&["user=a"; 2]).await, "++");
    let decision = fixture.gate.check(&check("user=a|cost=0").detail(true)).await.unwrap();
    let remaining: Vec<_> =
        decision.limits().iter().map(|limit| limit.decision.remaining()).collect();
    assert_eq!(remaining, [0, 2, 3]);

    let fixture =
        create_window_fixture(kind, "{ name: both, match: { path: [/a, /b] }, limit: 2/1m }").await;
    assert_eq!(
        fixture.outcomes(&["user=a|path=/a", "user=a|path=/b", "user=a|path=/a"]).await,
        "++-"
    );
}

async fn the_decision_describes_the_tightest_or_longest_refusing_limit(kind: StoreKind) {
    let fixture =
        create_window_fixture(kind, "{ name: loose, limit: 20/1m }, { name: tight, limit: 2/1m }")
            .await;
    let decision = fixture.at(30_000).decide("user=a").await;
    assert_eq!(
        (decision.rule(), decision.limit(), decision.remaining()),
        (Some("tight"), Some(2), 1)
    );
    assert_eq!(decision.reset_after().unwrap().as_secs(), 30);

    let fixture =
        create_window_fixture(kind, "{ name: second, limit: 2/1s }, { name: minute, limit: 3/1m }")
            .await;
    assert!(fixture.decide("user=a|cost=2").await.is_allowed());
    let decision = fixture.at(500).decide("user=a|cost=2").await;
    assert_eq!(
        (decision.rule(), decision.remaining(), retry_ms(&decision)),
        (Some("minute"), 0, Some(59_500))
    );
    let decision = fixture.decide("user=a|cost=3").await;
    assert_eq!(
        (decision.rule(), decision.reason(), retry_ms(&decision)),
        (Some("second"), Some(Reason::Never), None)
    );
}

async fn plans_share_their_usage(kind: StoreKind) {
    let plans = "plans: { business: 4/1h, pro: [1/1s, 9/1h], internal: unlimited }";
    let fixture =
        create_window_fixture(kind, &format!("{{ name: api, limit: 2/1h, {plans} }}")).await;
    assert_eq!(fixture.outcomes(&["user=a", "user=a|plan=unheard-of", "user=a"]).await, "++-");
    assert_eq!(fixture.outcomes(&["user=a|plan=BUSINESS"; 3]).await, "++-");
    assert_eq!(
        fixture.outcomes(&["user=a|plan=pro", "user=a|plan=pro", "user=a|plan=business"]).await,
        "+--"
    );
    let decision = fixture.decide("user=a|plan=internal").await;
    assert_eq!((decision.is_allowed(), decision.limit()), (true, None));
}

async fn costs_come_from_the_check_a_constant_or_an_attribute(kind: StoreKind) {
    let rules = "{ name: own }, { name: constant, cost: 2 }, { name: tokens, cost: tokens }";
    let fixture = create_window_fixture(kind, &rules.replace(" }", ", limit: 100/1h }")).await;
    let get_remaining = async |attributes| {
        let decision = fixture.gate.check(&check(attributes).detail(true)).await.unwrap();
        decision.limits().iter().map(|limit| limit.decision.remaining()).collect::<Vec<_>>()
    };
    assert_eq!(get_remaining("user=a|cost=5|tokens=30").await, [95, 98, 70]);
    for invalid in ["user=a|tokens=-1", "user=a|tokens=1.5"] {
        assert!(
            fixture
                .get_error(invalid)
                .await
                .contains("`tokens`, which must be a non-negative integer")
        );
    }
    assert!(fixture.get_error("user=a").await.contains("`tokens`, which is missing"));
    assert_eq!(get_remaining("user=a|cost=0").await, [95, 98, 70]);
}

async fn a_shadow_rule_only_reports(kind: StoreKind) {
    let fixture = create_window_fixture(
        kind,
        "{ name: candidate, group: g, shadow: true, limit: [2/1s, 9/1h] }, { name: real, group: g, limit: 3/1m },
         { name: no-attribute, shadow: true, by: absent, limit: 1/1h },
         { name: queue, shadow: true, algorithm: leaky-bucket, limit: 1/1h burst 9 }",
    )
    .await;
    for (time, allowed, remaining, shadow) in [
        (0, true, 2, ""),
        (0, true, 1, ""),
        (0, true, 0, "candidate"),
        (0, false, 0, "candidate"),
        (1_000, false, 0, ""),
    ] {
        let decision = fixture.at(time).decide("user=a").await;
        let actual =
            (decision.is_allowed(), decision.remaining(), decision.shadow().collect::<String>());
        assert_eq!(actual, (allowed, remaining, shadow.to_owned()));
        assert!(decision.delay().is_zero());
    }
    // The shadow rule was charged only when it had capacity and the request was allowed.
    let decision = fixture.gate.check(&check("user=a|cost=0").detail(true)).await.unwrap();
    let hourly =
        decision.limits().iter().find(|limit| limit.is_shadow && limit.quota.count() == 9).unwrap();
    assert_eq!(hourly.decision.remaining(), 7);
}

async fn several_checks_make_one_decision_or_one_each(kind: StoreKind) {
    let fixture = create_window_fixture(kind, "{ name: api, limit: 3/1m }").await;
    let checks = [check("user=a|cost=2"), check("user=b"), check("user=a")];
    assert_eq!(fixture.gate.check_all(&checks).await.unwrap().remaining(), 0);
    assert!(!fixture.gate.check_all(&checks).await.unwrap().is_allowed());

    let error = fixture.gate.check_each(&[check("user=b"), check("")]).await.unwrap_err();
    assert_eq!(error.index(), 1);
    let decisions = fixture
        .gate
        .check_each(&["user=b", "user=a", "user=b", "user=b"].map(check))
        .await
        .unwrap();
    let actual: Vec<_> =
        decisions.iter().map(|decision| (decision.is_allowed(), decision.remaining())).collect();
    assert_eq!(actual, [(true, 1), (false, 0), (true, 0), (false, 0)]);
}

async fn a_reload_refills_nothing(kind: StoreKind) {
    let rule = "{ name: api, by: user, limit: 2/1m, algorithm: fixed-window }";
    let fixture = Fixture::new(kind, &format!("rules: [{rule}]")).await;
    assert_eq!(fixture.outcomes(&["user=a"; 2]).await, "++");
    for _ in 0..100 {
        fixture.at(1_000).load(&format!("rules: [{{ name: new, by: user, limit: 9/1m }}, {rule}]"));
    }
    assert_eq!(retry_ms(&fixture.at(2_000).decide("user=a").await), Some(58_000));
}

async fn a_reset_clears_only_one_subject(kind: StoreKind) {
    let fixture = create_window_fixture(kind, "{ name: api, limit: [1/1m, 1/1h] }").await;
    assert_eq!(fixture.outcomes(&["user=a", "user=b", "user=a"]).await, "++-");
    fixture.gate.reset(&check("user=a")).await.unwrap();
    assert_eq!(fixture.outcomes(&["user=a", "user=b"]).await, "+-");
}

async fn local_and_shared_limits_make_one_decision(kind: StoreKind) {
    let fixture = create_window_fixture(
        kind,
        "{ name: node, engine: local, by: tenant, limit: 3/1m }, { name: user, limit: 2/1h }",
    )
    .await;
    let [a, b] = ["tenant=t|user=a", "tenant=t|user=b"];
    assert_eq!(fixture.outcomes(&[a, a, a, a, b, b]).await, "++--+-");
    assert_eq!(retry_ms(&fixture.decide(a).await), Some(3_600_000));
    assert_eq!(fixture.at(60_000).outcomes(&[b, b]).await, "+-");
}

async fn any_string_is_a_valid_key(kind: StoreKind) {
    let fixture = create_window_fixture(
        kind,
        "{ name: address, by: ip, limit: 5/1h }, { name: user, limit: 2/1h }",
    )
    .await;
    for (host, user) in
        ["pat", "a}b", "{}", "\r\nFLUSHALL\r\n", &"é".repeat(4_000)].into_iter().enumerate()
    {
        let attributes = format!("ip=192.0.2.{host}|user={user}");
        assert_eq!(fixture.outcomes(&[&*attributes; 3]).await, "++-");
        assert_eq!(
            fixture.decide(&format!("{attributes}|rule=address|cost=0")).await.remaining(),
            3
        );
    }
}
