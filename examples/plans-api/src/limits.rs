//! The Tidegate integration: the gate, the source of each account's plan, and the refusal response.

use anyhow::{Context, anyhow};
use tidegate::config::Reader;
use tidegate::http::RateLimit;
use tidegate::{Gate, ManualClock, PlanSource, SourceError, Subject};

use crate::Settings;
use crate::database::Database;
use crate::error::ApiError;

impl PlanSource for Database {
    const ATTRIBUTES: &[&str] = &["user"];

    async fn subject(&self, _: &str, account_id: &str) -> Result<Option<Subject>, SourceError> {
        // `plans` in the rules file would also work, but an override keeps each limit only in the
        // table that `GET /api/v1/plan` returns.
        Ok(self.find_account_plan(account_id).await?.map(|plan| {
            let limit = format!("{}/1h", plan.limit_per_hour);
            Subject::on_plan(plan.name).with_override("jokes", [limit])
        }))
    }
}

pub async fn build_gate(
    settings: &Settings,
    database: Database,
    clock: Option<ManualClock>,
) -> anyhow::Result<Gate> {
    let mut config = Reader::default().yaml(include_str!("../rules.yaml"))?;
    if let Some(url) = &settings.redis_url {
        config.store.url = url.parse().map_err(|error| anyhow!("cannot use REDIS_URL: {error}"))?;
    }
    let mut builder = config.builder().await?.plan_source(database);
    if let Some(clock) = clock {
        builder = builder.clock(clock);
    }
    Ok(builder.build())
}

pub fn build_layer(settings: &Settings, gate: &Gate) -> anyhow::Result<RateLimit> {
    let proxies = settings.trusted_proxies.iter().map(|proxy| proxy.trim());
    let limit = gate.layer().trusted_proxies(proxies).context("cannot use TRUSTED_PROXIES")?;
    Ok(limit.refusal(|refusal| {
        let mut response = ApiError::new(refusal.status(), refusal.to_string()).to_response();
        response.headers_mut().extend(refusal.headers().clone());
        response
    }))
}
