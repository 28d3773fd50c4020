//! The rows of the counter table: their format and their expiry.

use futures_util::future::join_all;
use tidegate::store::{Action, Counters, Operation, StoreOptions, Transaction};
use tidegate::{Algorithm, Millis};
use tidegate_testkit::SqlKind;

use super::DatabaseHost;
use crate::fixture::{EPOCH, Fixture, StoreKind, assert_within, retry_ms};
use crate::node::{FIVE_PER_YEAR, LONG_TIMEOUT, Node};
use crate::timelines::create_meter;

pub async fn refusals_and_peeks_write_nothing(host: &DatabaseHost) {
    let url = host.new_database();
    let rules = format!("{FIVE_PER_YEAR}, {{ name: closed, by: ip, missing: skip, limit: 0/1h }}");
    let node = Node::new(&url, LONG_TIMEOUT, &rules).await;
    for attributes in ["user=a|ip=10.0.0.1", "user=b|cost=6", "user=c|cost=0"] {
        assert!(!node.decide(attributes).await.is_degraded());
    }
    assert_eq!(host.count_counters(&url).await, 0);
    node.charge("user=a").await;
    assert_eq!(host.count_counters(&url).await, 1);
}

/// The expired rows outnumber one sweep's page, and have a prefix that no node uses any longer.
pub async fn only_expired_rows_are_deleted(host: &DatabaseHost) {
    let (url, rules) =
        (host.new_database(), "{ name: api, by: user, limit: 5/1ms, plans: { slow: 5/1m } }");
    let node = Node::new(&url, LONG_TIMEOUT, rules).await;
    node.charge("user=live|plan=slow|cost=5").await;
    let retired = Node::new(&url, &format!("{LONG_TIMEOUT}, prefix: retired"), rules).await;
    let users: Vec<_> = (0..2_500).map(|index| format!("user={index}")).collect();
    join_all(users.iter().map(|user| retired.charge(user))).await;
    retired.0.shutdown().await;
    assert_within(7, async || {
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        // The other prefix's canary also remains.
        host.count_counters(&url).await == 2
    })
    .await;
    assert!(!node.decide("user=live|plan=slow|cost=5").await.is_allowed());
}

/// The row of rule `log` (`5/1h`, `sliding-window-log`) for user `alice` under the prefix
/// `tidegate`, with a charge of 2 at time 0 and one of 3 a second later.
const SAMPLE_ID: &str = "7e7d27d2d520e5f73a384d4e8fba0926";
const SAMPLE_STATE: &str = "01e8c7ab95e73400000280c0ab95e73402e8070300";

pub async fn format_1_is_read_and_a_newer_row_fails_only_its_own_key(host: &DatabaseHost) {
    let url = &*host.new_database().leak();
    let clock = tidegate::ManualClock::starting_at(Millis(EPOCH + 2_000));
    let options = StoreOptions::default().timeout(std::time::Duration::from_secs(20)).unwrap();
    let fixture = Fixture { gate: StoreKind::Sql(url).node(options, &clock).await.build(), clock };
    fixture.load("rules: [{ name: log, by: user, limit: 5/1h, algorithm: sliding-window-log }]");
    let is_postgres =
        matches!(host, DatabaseHost::Server(server) if server.kind == SqlKind::Postgres);
    let bytes = |hex: &str| if is_postgres { format!(r"'\x{hex}'") } else { format!("x'{hex}'") };
    let id = if is_postgres { format!("'{SAMPLE_ID}'") } else { bytes(SAMPLE_ID) };
    let row = format!("({id}, {}, {})", bytes(SAMPLE_STATE), i64::MAX);
    host.run(url, &format!("INSERT INTO tidegate_counters VALUES {row}")).await;
    assert_eq!(retry_ms(&fixture.decide("user=alice|cost=2").await), Some(3_598_000));
    assert_eq!(retry_ms(&fixture.decide("user=alice|cost=3").await), Some(3_599_000));

    let newer = bytes(&SAMPLE_STATE.replacen("01", "02", 1));
    host.run(url, &format!("UPDATE tidegate_counters SET state = {newer} WHERE id = {id}")).await;
    let node = Node(fixture.gate);
    let decisions =
        join_all(["user=alice|cost=0", "user=bob"].map(|attributes| node.decide(attributes))).await;
    assert_eq!([0, 1].map(|index| decisions[index].is_degraded()), [true, false]);
    node.0.reset(&crate::fixture::check("user=alice")).await.unwrap();
    assert_eq!(node.charge("user=alice").await, 4);
}

/// A bucket of `10/1s` with a charge of 4 at time 0, and then a hold of 2 with ticket 7.
const SAMPLE_WITH_TICKET: &[u8] =
    b"\x01\x80\xc0\xab\x95\xe7\x34\xf0\x2e\x0a\x00\x01\x07\x80\xc0\xab\x95\xe7\x34\xf0\x2e";

#[test]
fn format_1_preserves_reservations_and_corruption_is_rejected() {
    let meter = &create_meter("10/1s", Algorithm::TokenBucket);
    let refund = Action::Adjust { charged: 2, owed: 0, charged_at: Millis(EPOCH), ticket: 7 };
    let transaction = Transaction::new(&[Operation { meter, key: b"", action: refund }]);
    let (id, mut counters) = (transaction.counters().next().unwrap(), Counters::default());
    counters.load(id, SAMPLE_WITH_TICKET).unwrap();
    // Without its reservation the hold would count as drained, and 7 would remain.
    assert_eq!(counters.apply(&transaction, Millis(EPOCH + 300))[0].remaining, 9);

    let truncated =
        (0..SAMPLE_WITH_TICKET.len()).map(|length| SAMPLE_WITH_TICKET[..length].to_vec());
    let too_long = [SAMPLE_WITH_TICKET, &[0]].concat();
    let too_large = [&[1, 0][..], &[0xff; 8], &[1, 0, 0, 0]].concat();
    let hit_in_the_future = vec![1, 5, 0, 0, 1, 6, 1, 0];
    for bytes in truncated.chain([too_long, too_large, hit_in_the_future]) {
        assert!(
            counters.load(id, &bytes).unwrap_err().to_string().contains("corrupt"),
            "{bytes:?}"
        );
    }
    assert!(counters.load(id, &[2]).unwrap_err().to_string().contains("newer"));
}
