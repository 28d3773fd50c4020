//! Loads a customer's usage, plan and refusals.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use tidegate::Subject;
use tidegate::admin::{Explanation, RuleReport};
use tidegate::database::AuditEntry;
use tidegate::policy::{Policy, Rule};

use super::identity::Customer;
use crate::dashboard::pages::refusals;
use crate::dashboard::{PageError, RequestContext};

/// The maximum number of the customer's keys whose refusals are read.
const MAX_KEYS: usize = 8;

/// Each field has its own error, so the page shows what it can during a store or database outage.
pub struct CustomerStatus {
    /// `None` if the attributes form no rule's key. A real request may match only some of these
    /// rules, so only the per-rule reports are meaningful, and not the overall decision.
    pub explanation: Result<Option<Explanation>, PageError>,
    /// Newest first.
    pub refusals: Result<Vec<AuditEntry>, PageError>,
    /// The customer's subject and its version.
    pub subject: Result<Option<(Subject, String)>, PageError>,
    /// The plan for each rule. A plan that is sent with requests is known only from the audit log.
    pub logged_plans: BTreeMap<String, String>,
}

impl CustomerStatus {
    pub async fn load(context: &RequestContext, policy: &Policy, customer: &Customer) -> Self {
        let rules = Vec::from_iter(policy.rules().iter().filter(|rule| customer.has_key_of(rule)));
        let explanation = explain(context, customer, &rules).await;
        let reports = explanation.iter().flatten().flat_map(|explanation| &explanation.rules);
        let shown = policy.show_input(customer.attribute(), customer.value());
        let clients = reports.map(|report| report.client.as_str()).chain([&*shown]).collect();
        let (refusals, subject) = tokio::join!(
            read_refusals(context, customer, clients),
            read_subject(context, customer)
        );

        let mut status = Self { explanation, refusals, subject, logged_plans: BTreeMap::new() };
        let has_plans = |name| policy.rule(name).is_some_and(|rule| rule.plans().next().is_some());
        let without_plan =
            status.reports().filter(|report| report.plan.is_none() && has_plans(&report.name));
        let logged =
            |report: &RuleReport| Some((report.name.clone(), status.logged_plan(&report.name)?));
        status.logged_plans = without_plan.filter_map(logged).collect();
        if let Err(error) = status.explain_on_logged_plans(context, customer, &rules).await {
            status.explanation = Err(error);
        }
        status
    }

    pub fn reports(&self) -> impl Iterator<Item = &RuleReport> {
        self.explanation.iter().flatten().flat_map(|explanation| &explanation.rules)
    }

    pub fn last_refusal_by(&self, rule: &str) -> Option<&AuditEntry> {
        self.refusals.iter().flatten().find(|entry| entry.rule == rule)
    }

    /// Returns the plan of the rule's last refusal, or else of the last refused request that
    /// matched it.
    fn logged_plan(&self, rule: &str) -> Option<String> {
        let matches_rule =
            |entry: &&AuditEntry| refusals::parse_rule_names(entry).iter().any(|name| name == rule);
        let entry = self
            .last_refusal_by(rule)
            .or_else(|| self.refusals.iter().flatten().find(matches_rule))?;
        refusals::parse_attributes(entry).remove("plan")
    }

    /// Groups `rules` by the plan that the audit log shows for them.
    pub fn group_by_plan<'r>(&self, rules: &[&'r Rule]) -> BTreeMap<Option<String>, Vec<&'r Rule>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for &rule in rules {
            groups.entry(self.logged_plans.get(rule.name()).cloned()).or_default().push(rule);
        }
        groups
    }

    async fn explain_on_logged_plans(
        &mut self,
        context: &RequestContext,
        customer: &Customer,
        rules: &[&Rule],
    ) -> Result<(), PageError> {
        let mut planned = BTreeMap::new();
        for (plan, rules) in self.group_by_plan(rules) {
            let Some(plan) = plan else { continue };
            let explanation =
                explain(context, &customer.clone().with("plan", &plan), &rules).await?;
            let reports = explanation.into_iter().flat_map(|explanation| explanation.rules);
            planned.extend(reports.map(|report| (report.name.clone(), report)));
        }
        for report in
            self.explanation.iter_mut().flatten().flat_map(|explanation| &mut explanation.rules)
        {
            if let Some(plan_report) = planned.remove(&report.name) {
                *report = plan_report;
            }
        }
        Ok(())
    }
}

/// Explains a check that names each of `rules`, so that they apply regardless of their `match`.
async fn explain(
    context: &RequestContext,
    customer: &Customer,
    rules: &[&Rule],
) -> Result<Option<Explanation>, PageError> {
    if rules.is_empty() {
        return Ok(None);
    }
    Ok(Some(context.admin().explain(&customer.build_check(rules.iter().copied())).await?))
}

async fn read_subject(
    context: &RequestContext,
    customer: &Customer,
) -> Result<Option<(Subject, String)>, PageError> {
    context.admin().check_database()?;
    Ok(context.admin().subject(customer.attribute(), customer.value()).await?)
}

async fn read_refusals(
    context: &RequestContext,
    customer: &Customer,
    clients: BTreeSet<&str>,
) -> Result<Vec<AuditEntry>, PageError> {
    let mut entries = Vec::new();
    for client in clients.into_iter().take(MAX_KEYS) {
        entries.extend(refusals::load_refusals(context, client).await?);
    }
    // The log has the same client id for user 42 and tenant 42.
    let is_customer_attribute = |name: &String| name != "plan" && customer.get(name).is_some();
    entries.retain(|entry| refusals::parse_attributes(entry).keys().any(is_customer_attribute));
    entries.sort_by_key(|entry| Reverse((entry.at, entry.id)));
    entries.dedup_by_key(|entry| entry.id);
    Ok(entries)
}
