//! The form actions of the customer page.

use tidegate::admin::Expect;
use tidegate::policy::Rule;

use super::{Customer, CustomerStatus};
use crate::dashboard::{ActionRedirect, PageError, RequestContext};

pub async fn submit_form(context: &RequestContext) -> Result<ActionRedirect, PageError> {
    let policy = context.dashboard.gate.policy();
    let customer = &Customer::from_request(context)?;
    // All customers share a global rule's counter, so this page does not reset it.
    let counts_customer = |rule: &&Rule| customer.has_key_of(rule) && rule.counts_by().len() > 0;
    let is_named =
        |rule: &&Rule| context.fields.find("rule").is_none_or(|name| name == rule.name());
    let rules = Vec::from_iter(policy.rules().iter().filter(counts_customer).filter(is_named));
    let message = match (context.action(), &rules[..]) {
        ("widen", _) => {
            let location = customer.clone().with_fields(context)?.url(context);
            return Ok(ActionRedirect { location, message: None });
        }
        ("plan", _) => assign_plan(context, customer).await?,
        (_, []) => return Err(PageError::invalid("No such rule counts this customer.")),
        ("reset", _) => {
            // A plan's limits can have their own periods, and therefore their own counters.
            for (plan, rules) in
                CustomerStatus::load(context, &policy, customer).await.group_by_plan(&rules)
            {
                let with_plan = plan
                    .iter()
                    .fold(customer.clone(), |customer, plan| customer.with("plan", plan));
                context.admin().reset(&with_plan.build_check(rules)).await?;
            }
            "Their usage is reset."
        }
        ("unban", _) => {
            context.admin().unban(&customer.build_check(rules)).await?;
            "The ban is lifted."
        }
        ("override", [rule]) => {
            set_override(context, customer, rule, &split_limits(context.fields.get("limit")))
                .await?;
            "The override applies here now, and on every node within two seconds."
        }
        ("restore", [rule]) => {
            set_override(context, customer, rule, &[]).await?;
            "The override has ended."
        }
        _ => return Err(PageError::not_found()),
    };
    Ok(ActionRedirect::new(customer.url(context), message))
}

/// Splits a list at its commas, except those within a count such as `1,000`.
fn split_limits(text: &str) -> Vec<String> {
    let mut limits = Vec::<String>::new();
    for piece in text.split(',') {
        match limits.last_mut() {
            Some(count) if count.bytes().all(|byte| byte.is_ascii_digit() || byte == b',') => {
                count.extend([",", piece.trim_end()]);
            }
            _ => limits.push(piece.trim().into()),
        }
    }
    limits
}

async fn set_override(
    context: &RequestContext,
    customer: &Customer,
    rule: &Rule,
    limits: &[String],
) -> Result<(), PageError> {
    let (attribute, value) = customer.find_subject(rule).ok_or_else(PageError::not_found)?;
    let until = if limits.is_empty() { None } else { context.parse_expiry()? };
    context.admin().set_override(attribute, &value, rule.name(), limits, until).await?;
    Ok(())
}

async fn assign_plan(
    context: &RequestContext,
    customer: &Customer,
) -> Result<&'static str, PageError> {
    let plan = Some(context.fields.get("plan").to_owned()).filter(|plan| !plan.is_empty());
    let message = if plan.is_some() { "The plan is assigned." } else { "The plan is removed." };
    let precondition = match context.fields.get("version") {
        "" => Expect::Absent,
        version => Expect::Version(version.to_owned()),
    };
    let (attribute, value) = (customer.attribute(), customer.value());
    context
        .admin()
        .update_subject(attribute, value, precondition, |subject| subject.plan = plan)
        .await?;
    Ok(message)
}

#[cfg(test)]
mod tests {
    use super::split_limits;

    #[test]
    fn a_comma_separates_limits_or_thousands() {
        assert_eq!(
            split_limits("10/1s,100/1m, 1,000,000/month"),
            ["10/1s", "100/1m", "1,000,000/month"]
        );
    }
}
