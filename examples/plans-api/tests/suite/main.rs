//! The API over real sockets: on SQLite and memory, and on MariaDB and Redis.

/// Runs each of these scenarios on both deployments.
macro_rules! test_on_both_deployments {
    ($($scenario:ident),+ $(,)?) => {
        test_on_both_deployments!(@ sqlite_and_memory: $($scenario),+);
        test_on_both_deployments!(@ mariadb_and_redis: $($scenario),+);
    };
    (@ $deployment:ident: $($scenario:ident),+) => {
        mod $deployment {$(
            #[tokio::test]
            async fn $scenario() {
                super::$scenario(&crate::deployment::Deployment::$deployment()).await;
            }
        )+}
    };
}

mod accounts;
mod client;
mod command;
mod deployment;
mod instances;
mod limits;
mod routes;
mod tokens;
