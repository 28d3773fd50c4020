//! A schema extension that checks each query and each field against the gate.

use std::net::IpAddr;
use std::sync::Arc;

use async_graphql::async_trait::async_trait;
use async_graphql::extensions::{
    Extension, ExtensionContext, ExtensionFactory, NextResolve, NextValidation, ResolveInfo,
};
use async_graphql::{ServerError, ServerResult, ValidationResult, Value};
use tidegate::{Check, Gate};

/// The extension. Each request's data must contain the client's [`IpAddr`].
#[derive(Clone)]
pub struct Limits(pub Gate);

impl Limits {
    async fn charge(&self, context: &ExtensionContext<'_>, check: Check<'_>) -> ServerResult<()> {
        let check = check.with("ip", context.data_unchecked::<IpAddr>().to_string());
        let decision = self
            .0
            .check(&check)
            .await
            .map_err(|error| ServerError::new(error.to_string(), None))?;
        let Some(reason) = decision.reason() else { return Ok(()) };

        let mut error = ServerError::new("Rate limited", None);
        let details = error.extensions.get_or_insert_default();
        details.set("reason", reason.as_str());
        if let Some(rule) = decision.rule() {
            details.set("rule", rule);
        }
        if let Some(wait) = decision.retry_after() {
            details.set("retryAfterMs", wait.as_millis() as u64);
        }
        Err(error)
    }
}

impl ExtensionFactory for Limits {
    fn create(&self) -> Arc<dyn Extension> {
        Arc::new(self.clone())
    }
}

#[async_trait]
impl Extension for Limits {
    /// The cost is known once a query is valid, which is before any resolver runs.
    async fn validation(
        &self,
        context: &ExtensionContext<'_>,
        next: NextValidation<'_>,
    ) -> Result<ValidationResult, Vec<ServerError>> {
        let query = next.run(context).await?;
        // A cost of 0 would be a peek, which charges nothing.
        let check = Check::new().rule("query-cost").cost(query.complexity.max(1) as u64);
        self.charge(context, check).await.map_err(|error| vec![error])?;
        Ok(query)
    }

    /// Each alias is resolved separately, so every repetition of a field in one query is charged.
    /// A refusal here fails the whole query, even if the field may be null.
    async fn resolve(
        &self,
        context: &ExtensionContext<'_>,
        info: ResolveInfo<'_>,
        next: NextResolve<'_>,
    ) -> ServerResult<Option<Value>> {
        let field = format!("{}.{}", info.parent_type, info.name);
        self.charge(context, Check::new().with("field", field)).await?;
        next.run(context, info).await
    }
}
