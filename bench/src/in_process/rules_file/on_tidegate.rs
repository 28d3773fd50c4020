//! The rules as a Tidegate rules file.

use anyhow::{Result, ensure};
use tidegate::{Check, Gate};

use super::{HourlyLimits, PRO_PLAN_FACTOR, Request, Rules};
use crate::gate::build_gate;

pub struct TidegateRules(Gate);

impl Rules for TidegateRules {
    const NAME: &str = "Tidegate";

    async fn new(limits: HourlyLimits) -> Result<Self> {
        let HourlyLimits { login, export, address, user, tenant } = limits;
        let pro_user = user * PRO_PLAN_FACTOR;
        let yaml = format!(
            "
exempt: [{{ path: /api/health }}, {{ ip: 10.0.0.0/8 }}]
rules:
  - name: login
    match: {{ path: /login, method: POST }}
    by: ip
    limit: {login}/1h
  - name: export
    match: {{ path: /api/*/exports/**, method: POST }}
    by: user
    limit: {export}/1h
  - name: address
    match: {{ path: /api/** }}
    by: ip
    limit: {address}/1h
  - name: user
    match: {{ path: [/api/*/orders/**, '/api/*/products/{{id}}', /api/*/search] }}
    by: user
    limit: {user}/1h
    plans: {{ pro: {pro_user}/1h }}
  - name: tenant
    match: {{ path: /api/** }}
    by: tenant
    limit: {tenant}/1h
"
        );
        Ok(Self(build_gate(&yaml).await?))
    }

    async fn check(&self, request: &Request) -> Result<Option<u64>> {
        let check = Check::new()
            .with("ip", &request.ip)
            .with("method", &request.method)
            .with("path", &request.path)
            .with("user", &request.user)
            .with("tenant", &request.tenant)
            .with("plan", &request.plan);
        let decision = self.0.check(&check).await?;
        ensure!(!decision.is_degraded(), "the decision is degraded: {decision:?}");
        Ok(decision.is_allowed().then(|| decision.remaining()))
    }
}
