//! Verifies that another implementation makes the same decisions as Tidegate.

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::{HourlyLimits, Request, Rules, TidegateRules};

const LOW_LIMIT: u32 = 3;
/// Remaining quotas are capped at this value, because a high limit refills between two checks.
const MAX_COMPARED_QUOTA: u64 = 100;
const USER_COUNT: usize = 120;
const REQUEST_COUNT: usize = 3_000;

/// Generates requests like the timed ones, mixed with requests that reach every other branch.
fn generate_requests() -> Vec<Request> {
    let other_paths = [
        "/login",
        "/api/v1/exports",
        "/api/v2/exports/orders/7",
        "/api/health",
        "/api/v1/profile",
        "/api/v1/products",
        "/api/v1/products/7/reviews",
        "/api/v1/search/history",
        "/index.html",
    ];
    let mut random = Rng::with_seed(2);
    let generate_request = |_| {
        let mut request = Request::generate(random.usize(..USER_COUNT), &mut random);
        if random.bool() {
            request.path = other_paths[random.usize(..other_paths.len())].to_owned();
            request.method = if random.u8(..4) == 0 { "GET" } else { "POST" }.to_owned();
        }
        if random.u8(..20) == 0 {
            request.ip = "10.1.2.3".to_owned();
        }
        request
    };
    (0..REQUEST_COUNT).map(generate_request).collect()
}

/// Lowers one rule's limit at a time. With two low limits the results would differ legitimately:
/// governors in sequence charge the first limit even if the second refuses.
pub async fn compare_decisions<Peer: Rules>() -> Result<()> {
    let requests = generate_requests();
    let cap = |remaining: u64| remaining.min(MAX_COMPARED_QUOTA);
    for limits in [
        HourlyLimits { login: LOW_LIMIT, ..HourlyLimits::HIGH },
        HourlyLimits { export: LOW_LIMIT, ..HourlyLimits::HIGH },
        HourlyLimits { address: LOW_LIMIT, ..HourlyLimits::HIGH },
        HourlyLimits { user: LOW_LIMIT, ..HourlyLimits::HIGH },
        HourlyLimits { tenant: LOW_LIMIT, ..HourlyLimits::HIGH },
    ] {
        let tidegate = TidegateRules::new(limits).await?;
        let peer = Peer::new(limits).await?;
        let mut refusal_count = 0;
        for request in &requests {
            let expected = tidegate.check(request).await?.map(cap);
            let actual = peer.check(request).await?.map(cap);
            ensure!(
                actual == expected,
                "{} returned {actual:?} and Tidegate {expected:?} for {request:?} under {limits:?}",
                Peer::NAME
            );
            refusal_count += usize::from(expected.is_none());
        }
        ensure!(refusal_count > 0, "no request was refused under {limits:?}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::GovernorRules;
    use super::compare_decisions;

    #[tokio::test]
    async fn governor_rules_match_the_rules_file() {
        compare_decisions::<GovernorRules<std::hash::RandomState>>().await.unwrap();
    }

    #[cfg(feature = "limitador")]
    #[tokio::test]
    async fn limitador_rules_match_the_rules_file() {
        compare_decisions::<super::super::on_limitador::LimitadorRules>().await.unwrap();
    }
}
