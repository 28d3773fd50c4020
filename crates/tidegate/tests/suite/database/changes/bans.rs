//! Listing and lifting bans.

use tidegate::admin::ErrorKind;
use tidegate::{Millis, Reason};

use super::get_error_kind;
use crate::database::TestDatabase;
use crate::fixture::{EPOCH, Fixture, check};

const RULES: &str = "
defaults: { limit: 1/1m, missing: skip, ban: { after: 1/1m, for: 1h } }
rules: [{ name: users, by: user }, { name: keys, by: header.x-api-key }]";

impl Fixture {
    async fn list_banned_clients(&self) -> Vec<String> {
        self.admin().bans(None).await.unwrap().items.into_iter().map(|ban| ban.client).collect()
    }
}

pub async fn bans_are_listed_lifted_and_restored(database: TestDatabase) {
    let node = database.start_node(RULES).await;
    let secret = "header.x-api-key=sk-live-1";
    for (time, attributes) in [(0, "user=eve"), (1, secret), (2, "user=al")] {
        assert_eq!(node.at(time).outcomes(&[attributes; 2]).await, "+-");
    }
    let admin = node.at(120_000).admin();
    let bans = admin.bans(None).await.unwrap().items;
    assert_eq!((&*bans[2].client, &*bans[2].rule), ("eve", "users"));
    assert_eq!((bans[2].since, bans[2].until), (Millis(EPOCH), Millis(EPOCH + 3_600_000)));
    assert!(bans[1].client.starts_with("sha256:"));
    assert!(
        database.start_node(RULES).await.list_banned_clients().await.is_empty(),
        "another node's memory has none"
    );

    let lift_change = admin.lift_ban(&bans[1].id).await.unwrap().unwrap();
    assert_eq!(node.outcomes(&[secret]).await, "+");
    assert_eq!(get_error_kind(admin.lift_ban(&bans[1].id).await), ErrorKind::NotFound);
    admin.undo(lift_change.id).await.unwrap();
    assert_eq!(node.decide(secret).await.reason(), Some(Reason::Banned));

    admin.unban(&check("user=eve")).await.unwrap().unwrap();
    let reset = admin.reset(&check("user=al")).await.unwrap().unwrap();
    assert_eq!((&*reset.summary, reset.can_undo), ("Reset `al` under rule `users`", false));
    assert_eq!(node.list_banned_clients().await, [&*bans[1].client]);
    assert!(node.at(3_600_001).list_banned_clients().await.is_empty());
}

#[tokio::test]
async fn bans_are_paginated() {
    let database = TestDatabase::sqlite();
    let node = database.start_node(RULES).await;
    for index in 0..450 {
        node.at(index / 150).outcomes(&[&*format!("user={index}"); 2]).await;
    }
    let mut clients = Vec::new();
    let mut after = None;
    for _ in 0..3 {
        let page = node.admin().bans(after.as_deref()).await.unwrap();
        clients.extend(page.items.iter().map(|ban| ban.client.parse::<u64>().unwrap()));
        after = page.next;
    }
    clients.sort_unstable();
    assert_eq!((clients, after), (Vec::from_iter(0..450), None));
}
