//! Which values are shown as digests, and the use of a digest instead of its value.

use std::time::Duration;

use tidegate::Subject;
use tidegate::admin::{ErrorKind, Expect};
use tidegate::config::Reader;
use tidegate::database::{AuditOptions, AuditQuery, Database};
use tidegate_testkit::wait_until_async;

use super::get_error_kind;
use crate::database::TestDatabase;
use crate::fixture::{EPOCH, Fixture, StoreKind, check, create_isolated_options};

const RULES: &str = "
defaults: { algorithm: fixed-window, missing: skip, limit: 1/1h }
rules:
  - { name: api, by: api_key, plans: { pro: 5/1h } }
  - { name: users, by: user }";
/// The digest of `abc`.
const DIGEST: &str = "sha256:ba7816bf8f01cfea";

#[test]
fn credentials_are_secret_by_name_or_by_form() {
    let policy = Reader::default()
        .yaml("identity: { secrets: [claim.email], user: claim.email }")
        .unwrap()
        .policy;
    let random_key = "0123456789abcdefABCDEF0123456789";
    for (attribute, value, is_secret) in [
        ("api_key", "a", true),
        ("password", "a", true),
        ("bearer", "a", true),
        ("param.token", "a", true),
        ("user", "a", true),
        ("tokens", "5", false),
        ("key", "alice", false),
        ("key", random_key, true),
        ("key", &random_key[1..], false),
        ("key", "123e4567-e89b-12d3-a456-426614174000", false),
        ("key", "Bearer 0123456789-abcdef", true),
        ("tenant", random_key, false),
        ("tenant", "sk-0123456789abcdefg", true),
        ("tenant", "sk-0123456789abcdef", false),
        ("tenant", "eyjhbgcioijiuzi1nij9.e30.x", true),
    ] {
        assert_eq!(
            policy.show(attribute, value.as_bytes()) != value,
            is_secret,
            "{attribute}={value}"
        );
    }
}

pub async fn a_digest_identifies_its_customer_on_every_node(database: TestDatabase) {
    let options = create_isolated_options();
    let clock = tidegate::ManualClock::starting_at(tidegate::Millis(EPOCH));
    let start_node = async || {
        let builder =
            StoreKind::Sql(database.url.clone().leak()).node(options.clone(), &clock).await;
        let audit = AuditOptions::default().or_spool(database.spool()).clock(clock.clone());
        let connected = Database::connect(database.url.parse().unwrap(), audit).await.unwrap();
        let policy = Reader::default().yaml(RULES).unwrap().policy;
        Fixture { gate: builder.policy(policy).database(connected).build(), clock: clock.clone() }
    };
    let first = start_node().await;
    assert_eq!(first.outcomes(&["api_key=abc"; 2]).await, "+-");
    assert_eq!(first.read_entries(AuditQuery::default()).await[0].client, DIGEST);

    let node = start_node().await;
    let admin = node.admin();
    let by_digest = check("").with("api_key", DIGEST);
    wait_until_async(async || admin.explain(&by_digest).await.is_ok()).await;
    let explanation = admin.explain(&by_digest).await.unwrap();
    assert_eq!((explanation.decision.is_allowed(), &*explanation.rules[0].client), (false, DIGEST));
    admin.reset(&by_digest).await.unwrap();
    assert_eq!(node.outcomes(&["api_key=abc"]).await, "+");
    admin.put_subject("api_key", DIGEST, Subject::on_plan("pro"), Expect::Any).await.unwrap();
    assert_eq!(node.get_limit_for("api_key=abc").await, Some(5));
    assert!(admin.subject("api_key", DIGEST).await.unwrap().is_some());

    // A digest is no credential, and does not reveal its value under an attribute that is not secret.
    assert_eq!(node.get_limit_for(&format!("api_key={DIGEST}")).await, Some(1));
    assert!(node.gate.subject("api_key", DIGEST).await.is_err());
    assert_eq!(
        get_error_kind(admin.explain(&check("").with("user", DIGEST)).await),
        ErrorKind::Invalid
    );
}

#[tokio::test]
async fn an_unknown_digest_is_an_error() {
    let database = TestDatabase::sqlite();
    let node = database.start_node(RULES).await;
    let admin = node.admin();
    let by_digest = check("").with("api_key", DIGEST);
    let errors = [
        admin.explain(&by_digest).await.unwrap_err(),
        admin.reset(&by_digest).await.unwrap_err(),
        admin.unban(&by_digest).await.unwrap_err(),
        admin
            .put_subject("api_key", DIGEST, Subject::on_plan("pro"), Expect::Any)
            .await
            .unwrap_err(),
        admin.delete_subject("api_key", DIGEST, Expect::Any).await.unwrap_err(),
    ];
    for error in errors {
        assert!(error.kind() == ErrorKind::Invalid && error.message().contains(DIGEST), "{error}");
    }
    assert_eq!(node.list_history().await, [""; 0]);
}

#[tokio::test]
async fn a_subject_is_found_by_its_digest_under_another_store() {
    let database = TestDatabase::sqlite();
    let first = database.start_node(RULES).await;
    first.gate.set_subject("api_key", "abc", Subject::on_plan("pro")).await.unwrap();
    first.gate.shutdown().await;

    let node = database.start_node(RULES).await;
    assert_eq!(node.get_limit_for("api_key=abc").await, Some(5));
    node.admin().delete_subject("api_key", DIGEST, Expect::Any).await.unwrap().unwrap();
    assert_eq!(node.get_limit_for("api_key=abc").await, Some(1));
}

#[tokio::test]
async fn only_the_values_of_subjects_are_retained_indefinitely() {
    let database = TestDatabase::sqlite();
    let node = database.start_node(RULES).await;
    node.gate.set_subject("api_key", "a", Subject::on_plan("pro")).await.unwrap();
    assert_eq!(node.outcomes(&["api_key=abc"; 2]).await, "+-");
    let explain = async |digest| node.admin().explain(&check("").with("api_key", digest)).await;
    let mut day_count = 0;
    // The time of use is that of the write, which happens in the background.
    wait_until_async(async || {
        day_count += 36;
        node.at(Duration::from_hours(24 * day_count).as_millis() as u64)
            .database()
            .prune()
            .await
            .unwrap();
        node.admin().unban(&check("").with("api_key", DIGEST)).await.is_err()
    })
    .await;
    assert!(explain("sha256:ca978112ca1bbdca").await.is_ok());
}
