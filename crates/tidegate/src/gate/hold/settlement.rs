//! The outcome of the work that a hold covers.

use crate::error::CheckError;

/// The outcome of the work that a hold covers. What it does not set stays as it was charged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Settlement {
    pub(super) cost: Option<u64>,
    attributes: Vec<(String, String)>,
    pub(super) status: Option<u16>,
    /// Whether the work never began, so that even constant costs are refunded.
    pub(super) is_cancelled: bool,
}

impl Settlement {
    /// Creates a settlement that releases slots and changes no charge.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the actual cost, for the rules that charged the check's cost.
    pub fn cost(self, cost: u64) -> Self {
        Self { cost: Some(cost), ..self }
    }

    /// Sets the actual value of `attribute`, for the rules that take their cost from it.
    pub fn with(mut self, attribute: impl Into<String>, cost: impl ToString) -> Self {
        self.attributes.push((attribute.into(), cost.to_string()));
        self
    }

    /// Sets the HTTP status. Rules whose `charge_on` does not list it are refunded.
    pub fn status(self, status: u16) -> Self {
        Self { status: Some(status), ..self }
    }

    pub(in crate::gate) fn cancelled() -> Self {
        Self { is_cancelled: true, ..Self::default() }
    }

    pub(super) fn corrects_a_cost(&self) -> bool {
        self.cost.is_some() || !self.attributes.is_empty()
    }

    pub(super) fn list_attribute_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.attributes.iter().map(|(name, _)| &**name)
    }

    pub(super) fn parse_cost(&self, attribute: &str) -> Result<Option<u64>, CheckError> {
        let entry = self.attributes.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(attribute));
        entry.map(|(_, text)| text.trim().parse()).transpose().map_err(|_| {
            CheckError::new(format_args!(
                "the attribute `{attribute}` must be a non-negative integer"
            ))
        })
    }
}
