//! Several instances on one MariaDB and one Redis.

use std::time::Duration;

use futures_util::future::join_all;
use plans_api::Settings;
use tidegate_testkit::{SqlKind, SqlServer};

use crate::client::PASSWORD;
use crate::deployment::Deployment;

#[tokio::test]
async fn concurrently_started_instances_share_one_limit() {
    let deployment = Deployment::mariadb_and_redis();
    let instances = join_all((0..3).map(|_| deployment.start())).await;
    let token = instances[0].sign_up("a@example.org", "BUSINESS").await;

    let responses =
        join_all(instances.iter().cycle().take(60).map(|api| api.get_joke(&token))).await;
    let count = |status| responses.iter().filter(|response| response.status == status).count();
    assert_eq!((count(200), count(429)), (40, 20));
}

#[tokio::test]
async fn upgrade_reaches_another_instance_within_one_second() {
    let deployment = Deployment::mariadb_and_redis();
    let (first, second) = tokio::join!(deployment.start(), deployment.start());
    let token = first.sign_up("a@example.org", "FREE").await;
    second.assert_remaining_jokes(&token, 20).await;
    first.assert_remaining_jokes(&token, 0).await;

    first.change_plan(&token, "BUSINESS").await;
    deployment.clock.advance(Duration::from_secs(1));
    second.assert_remaining_jokes(&token, 20).await;
    first.assert_remaining_jokes(&token, 0).await;
}

#[tokio::test]
async fn cached_plan_applies_while_database_is_unavailable() {
    let deployment = Deployment::sqlite_and_memory();
    let mut mariadb = SqlServer::start(SqlKind::Mysql);
    let settings = Settings { database_url: mariadb.new_database(), ..deployment.settings() };
    let api = deployment.start_with(settings).await;
    let token = api.sign_up("a@example.org", "BUSINESS").await;
    assert_eq!(api.get_joke(&token).await.status, 200);

    mariadb.kill();
    deployment.clock.advance(Duration::from_secs(60));
    let (login, _) =
        tokio::join!(api.log_in("a@example.org", PASSWORD), api.assert_remaining_jokes(&token, 39));
    login.assert_error("503 SERVICE_UNAVAILABLE");
}
