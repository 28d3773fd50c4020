//! The contents and retention of the audit log.

use futures_util::future::join_all;
use tidegate::database::{AuditEntry, AuditQuery};
use tidegate::{Check, Millis};

use super::{TestDatabase, on_every_database};
use crate::fixture::{EPOCH, check};

on_every_database!(
    a_returned_decision_is_immediately_readable,
    ids_of_any_characters_stay_distinct,
    pages_and_filters_miss_nothing,
    a_decision_has_one_row_for_each_key,
    a_flood_of_refusals_is_aggregated,
    the_newest_refusals_come_first,
    secrets_are_logged_as_digests,
    retention_deletes_old_rows_and_their_totals,
    nodes_that_start_together_share_one_log,
);

const ALL: &str = "rules: [{ name: api, by: user, limit: 2/1m, audit: all }]";
const DAY: u64 = 86_400_000;

/// Formats each entry as `time rule client outcome×count`.
fn format_entries(entries: &[AuditEntry]) -> Vec<String> {
    let format_entry = |entry: &AuditEntry| {
        let outcome = entry.reason.as_deref().unwrap_or("allowed");
        format!("{} {} {} {outcome}×{}", entry.at.0 - EPOCH, entry.rule, entry.client, entry.count)
    };
    entries.iter().map(format_entry).collect()
}

async fn a_returned_decision_is_immediately_readable(database: TestDatabase) {
    let node = database.start_node(&format!("{ALL}\ndeny: [{{ device: stolen }}]")).await;
    assert_eq!(node.read_totals("alice").await, None);
    for (time, attributes, totals) in [
        (0, "user=alice", (1, 0)),
        (0, "user=alice|cost=0", (1, 0)),
        (5, "user=alice", (2, 0)),
        (5, "user=alice", (3, 1)),
        (7, "user=alice|cost=3", (4, 2)),
        (9, "user=alice|device=stolen", (5, 3)),
    ] {
        let _ = node.at(time).decide(attributes).await;
        assert_eq!(node.read_totals("alice").await, Some(totals), "{attributes}");
    }
    let entries = node.read_entries(AuditQuery::of("alice")).await;
    assert_eq!(
        format_entries(&entries),
        [
            "0 api alice allowed×1",
            "5 api alice allowed×1",
            "5 api alice limit×1",
            "7 api alice never×1",
            "9 api alice denied×1"
        ]
    );
    assert_eq!(entries[3].request, r#"{"rule":["api"],"attributes":{"user":"alice"},"cost":3}"#);
}

async fn ids_of_any_characters_stay_distinct(database: TestDatabase) {
    let node = database.start_node(ALL).await;
    let long = "é".repeat(4_000);
    let longer = "é".repeat(4_000) + "x";
    let ids = [
        "a",
        "A",
        "a ",
        "á",
        "a\0",
        "a\0\0",
        "a/b?c#d",
        "'; DROP TABLE x; --",
        "%",
        "\\N\t\n",
        "🌊",
        "🌈",
        &long,
        &longer,
    ];
    for (index, id) in ids.iter().enumerate() {
        let checks = vec![Check::new().with("user", *id); index + 1];
        assert_eq!(node.gate.check_each(&checks).await.unwrap().len(), index + 1);
    }
    for (count, id) in (1u64..).zip(ids) {
        assert_eq!(node.read_totals(id).await, Some((count, count.saturating_sub(2))), "{id:?}");
        let entries = node.read_entries(AuditQuery::of(id)).await;
        assert_eq!(entries.len() as u64, count, "{id:?}");
        assert!(entries[0].client == id || entries[0].client.contains("…sha256:"), "{id:?}");
        assert!(entries[0].client.len() <= 256 && entries[0].request.len() < 400);
    }
}

async fn pages_and_filters_miss_nothing(database: TestDatabase) {
    let node = database
        .start_node(
            "defaults: { by: user, match: by-name, audit: all, algorithm: fixed-window }
rules: [{ name: a, limit: 1100/1h }, { name: b, limit: 10/1h }]",
        )
        .await;
    let round = ["user=alice|rule=a", "user=alice|rule=b", "user=bob|rule=a"].map(check);
    for time in 0..12 {
        let checks: Vec<_> = round.iter().cycle().take(300).cloned().collect();
        let _ = node.at(time).gate.check_each(&checks).await.unwrap();
    }
    let first = node.database().audit(&AuditQuery::of("alice")).await.unwrap();
    assert_eq!((first.entries.len(), first.next.is_some()), (1_000, true));
    // (client, rule, allowed, from, to)
    for (filters, count) in [
        ((Some("alice"), None, None, None, None), 2_400),
        ((Some("alice"), Some("a"), None, None, None), 1_200),
        ((Some("alice"), Some("a"), Some(false), None, None), 100),
        ((Some("alice"), None, Some(true), None, None), 1_110),
        ((Some("alice"), None, None, Some(2), Some(5)), 600),
        ((Some("bob"), Some("b"), None, None, None), 0),
        ((Some("carol"), None, None, None, None), 0),
        ((None, None, None, None, None), 3_600),
        ((None, Some("a"), Some(true), Some(1), None), 2_000),
        ((None, None, Some(false), None, Some(1)), 90),
    ] {
        let mut query = AuditQuery::default();
        [query.client, query.rule] =
            [filters.0, filters.1].map(|value: Option<&str>| value.map(String::from));
        [query.from, query.to] =
            [filters.3, filters.4].map(|value| value.map(|time| Millis(EPOCH + time)));
        query.is_allowed = filters.2;
        let entries = node.read_entries(query).await;
        assert_eq!(entries.len(), count, "{filters:?}");
        assert!(entries.is_sorted_by(|a, b| (a.at, a.id) < (b.at, b.id)), "{filters:?}");
    }
}

async fn a_decision_has_one_row_for_each_key(database: TestDatabase) {
    let node = database
        .start_node(
            "rules:
  - { name: hourly, by: user, limit: 9/1h, audit: all, plans: { staff: unlimited } }
  - { name: burst, by: user, limit: 1/1s, audit: all, plans: { staff: unlimited } }
  - { name: team, by: tenant, limit: 3/1h, missing: skip }
  - { name: quiet, by: device, limit: 0/1h, missing: skip, audit: off }
  - { name: trial, by: global, limit: 0/1h, audit: all, shadow: true }",
        )
        .await;
    let checks = [
        "user=a|tenant=t",
        "user=a|tenant=t",
        "user=b|tenant=t|cost=3|plan=staff",
        "user=c|device=d",
        "user=d|plan=staff",
    ];
    for (time, (attributes, outcome)) in (0..).zip(checks.iter().zip(["+", "-", "-", "-", "+"])) {
        assert_eq!(node.at(time).outcomes(&[attributes]).await, outcome);
    }
    let mut rows = format_entries(&node.read_entries(AuditQuery::default()).await);
    rows.sort();
    assert_eq!(
        rows,
        [
            "0 hourly a allowed×1",
            "1 burst a limit×1",
            "2 hourly b limit×1",
            "2 team t limit×1",
            "3 hourly c never×1",
            "4 hourly d allowed×1"
        ]
    );
    assert_eq!([node.read_totals("t").await, node.read_totals("a").await], [None, Some((2, 1))]);
    for (client, rule, count) in [
        (Some("a"), None, 2),
        (Some("a"), Some("hourly"), 2),
        (Some("a"), Some("burst"), 2),
        (None, Some("burst"), 5),
    ] {
        let mut query = AuditQuery::default();
        [query.client, query.rule] =
            [client, rule].map(|time: Option<&str>| time.map(String::from));
        assert_eq!(node.read_entries(query).await.len(), count, "{client:?} {rule:?}");
    }
    assert_eq!(
        node.read_entries(AuditQuery::of("d")).await[0].request,
        r#"{"rule":["hourly","burst"],"attributes":{"plan":"staff","user":"d"},"cost":1}"#
    );
}

async fn the_newest_refusals_come_first(database: TestDatabase) {
    let rules = "rules:
      - { name: api, by: user, missing: skip, limit: 1/1h, audit: all }
      - { name: team, by: tenant, missing: skip, limit: 0/1h }";
    let node = database.start_node(rules).await;
    let checks = ["user=al", "user=al", "tenant=al", "user=bo", "user=bo", "user=al"];
    for (time, attributes) in (0..).zip(checks) {
        let _ = node.at(time).decide(attributes).await;
    }
    let [first, second, bo_refusal, last] =
        ["1 api al limit×1", "2 team al never×1", "4 api bo limit×1", "5 api al limit×1"];
    let read_refusals =
        async |limit| format_entries(&node.database().refusals_of("al", limit).await.unwrap());
    assert_eq!(read_refusals(9).await, [last, second, first]);
    assert_eq!(read_refusals(2).await, [last, second]);
    assert_eq!(read_refusals(1).await, [last, second], "each rule's last is kept");

    for (from, limit, expected, is_partial) in [
        (0, 5, vec![last, bo_refusal, second, first], false),
        (0, 3, vec![last, bo_refusal, second], true),
        (3, 3, vec![last, bo_refusal], false),
    ] {
        let recent = node.database().recent_refusals(Millis(EPOCH + from), limit).await.unwrap();
        assert_eq!(format_entries(&recent.entries), expected);
        assert_eq!(recent.is_partial, is_partial);
    }
}

async fn a_flood_of_refusals_is_aggregated(database: TestDatabase) {
    let node = database.start_node("rules: [{ name: api, by: user, limit: 0/1m }]").await;
    // None of these checks yields, so the writer cannot run between them.
    for index in 0..10_000 {
        assert_eq!(node.outcomes(&["user=one", &format!("user=many{index}")]).await, "--");
    }
    assert_eq!(
        format_entries(&node.read_entries(AuditQuery::of("one")).await),
        ["0 api one never×10000"]
    );
    let entries = node.read_entries(AuditQuery::default()).await;
    assert_eq!((entries.len(), entries.iter().map(|value| value.count).sum()), (1_025, 20_000u64));
    assert_eq!(node.read_entries(AuditQuery::of("(others)")).await.len(), 1);
}

async fn secrets_are_logged_as_digests(database: TestDatabase) {
    let node = database
        .start_node(
            "identity: { secrets: [key] }
rules: [{ name: a, by: key, limit: 1/1m, audit: all }, { name: b, by: [user, header.x-api-key], limit: 1/1m }]",
        )
        .await;
    let attributes = "key=test-secret-123|user=alice|header.x-api-key=test-secret-456";
    assert_eq!(node.outcomes(&[attributes; 2]).await, "+-");
    let entries = node.read_entries(AuditQuery::default()).await;
    assert_eq!(entries.len(), 3);
    assert!(!format!("{entries:?}").contains("test-secret"), "{entries:?}");
    for id in ["test-secret-123", &entries[0].client] {
        assert_eq!(node.read_totals(id).await, Some((2, 1)));
        assert_eq!(node.read_entries(AuditQuery::of(id)).await.len(), 2);
    }
}

async fn retention_deletes_old_rows_and_their_totals(database: TestDatabase) {
    let rules = "rules:
  - { name: all, by: user, limit: 2/1m, audit: all, missing: skip }
  - { name: refusals, by: key, limit: 0/1m, missing: skip }";
    let node = database.start_node(&format!("audit: {{ max_refusals: 3 }}\n{rules}")).await;
    let _ = node.gate.check_each(&vec![check("user=old"); 2_500]).await.unwrap();
    assert_eq!(node.outcomes(&["user=both"; 3]).await, "++-");
    for (day, key) in (0..).zip(["a", "b", "c", "d", "e"]) {
        assert_eq!(node.at(day * DAY).outcomes(&[&format!("key={key}")]).await, "-");
    }
    assert_eq!(node.outcomes(&["user=both"]).await, "+");
    let mut refusals = AuditQuery::default();
    refusals.rule = Some("refusals".into());
    for (day, retained) in [(4, "cde"), (32, "cde"), (33, "de"), (4_000, "")] {
        node.at(day * DAY).database().prune().await.unwrap();
        let clients: String = node
            .read_entries(refusals.clone())
            .await
            .into_iter()
            .map(|entry| entry.client)
            .collect();
        assert_eq!(
            (&*clients, node.read_totals("old").await),
            (retained, Some((2_500, 2_498))),
            "day {day}"
        );
    }

    let yaml = format!("audit: {{ retention: 7d }}\n{rules}");
    let nodes = join_all([(); 2].map(|()| database.start_node(&yaml))).await;
    for pruned in join_all(nodes.iter().map(|node| node.at(8 * DAY).database().prune())).await {
        pruned.unwrap();
    }
    assert_eq!(
        [node.read_totals("old").await, node.read_totals("both").await],
        [None, Some((1, 0))]
    );
    assert_eq!(node.read_entries(AuditQuery::default()).await.len(), 1);
}

async fn nodes_that_start_together_share_one_log(database: TestDatabase) {
    let nodes = join_all([(); 6].map(|()| database.start_node(ALL))).await;
    let send_checks = async |node: &crate::fixture::Fixture| {
        assert_eq!(node.database().status().error, None);
        for _ in 0..5 {
            let _ = node.gate.check_each(&["user=a", "user=b", "user=c"].map(check)).await.unwrap();
        }
        node.gate.shutdown().await;
    };
    join_all(nodes.iter().map(send_checks)).await;
    assert_eq!(std::fs::read_dir(database.spool()).into_iter().flatten().count(), 0);
    assert_eq!(database.start_node(ALL).await.read_totals("b").await, Some((30, 18)));
}
