//! Reports the changes of policy that restart usage from zero.

use super::Gate;
use crate::lock;
use crate::policy::Policy;
use crate::usage_loss::{CounterLayout, UsageLossKind};

impl Gate {
    /// Returns the properties of the active rules that determine their counters. Save it, and pass
    /// it to [`report_counter_resets`](Self::report_counter_resets) after a restart.
    pub fn get_counter_layout(&self) -> CounterLayout {
        self.create_counter_layout(&self.policy())
    }

    #[doc(hidden)]
    pub fn create_counter_layout(&self, policy: &Policy) -> CounterLayout {
        CounterLayout::new(policy, policy.iter_rules(), self.has_shared_store())
    }

    /// Reports a [usage loss](Self::usage_losses) if a rule of `previous` now has another name, key,
    /// period or algorithm. A running gate does this by itself at each change of its policy.
    pub fn report_counter_resets(&self, previous: &CounterLayout) {
        self.report_layout_change(previous, &self.get_counter_layout());
    }

    /// Returns whether two policies have the same layout, in time proportional to their difference.
    #[doc(hidden)]
    pub fn is_same_counter_layout(&self, old_policy: &Policy, new_policy: &Policy) -> bool {
        let [old, new] = self.create_partial_layouts(old_policy, new_policy);
        old == new
    }

    /// Reports the resets that `new_policy` causes. It is about to replace the active policy.
    pub(super) fn report_policy_change(&self, new_policy: &Policy) {
        let [old, new] = self.create_partial_layouts(&self.policy(), new_policy);
        self.report_layout_change(&old, &new);
    }

    /// Returns what a change from `old_policy` to `new_policy` would report.
    pub(crate) fn describe_counter_resets(
        &self,
        old_policy: &Policy,
        new_policy: &Policy,
    ) -> Option<String> {
        let [old, new] = self.create_partial_layouts(old_policy, new_policy);
        lock(&self.0.usage_losses.rule_changes).describe_resets(&old.compare_with(&new), self.now())
    }

    fn report_layout_change(&self, old: &CounterLayout, new: &CounterLayout) {
        let diff = old.compare_with(new);
        let mut rule_changes = lock(&self.0.usage_losses.rule_changes);
        if let Some(message) = rule_changes.describe_resets(&diff, self.now()) {
            self.report_usage_loss(UsageLossKind::RuleChanged, message);
        }
        rule_changes.record_diff(&diff, self.now());
    }

    /// Returns the layouts of only the rules that may differ between the two policies.
    fn create_partial_layouts(&self, old: &Policy, new: &Policy) -> [CounterLayout; 2] {
        [(old, new), (new, old)].map(|(policy, other)| {
            CounterLayout::new(policy, policy.iter_unshared_rules(other), self.has_shared_store())
        })
    }
}
