//! A list that is truncated when long, with a filter field.

use maud::{Html, html};

use super::format_count;
use crate::dashboard::RequestContext;

const MAX_VISIBLE: usize = 100;
const FILTER_THRESHOLD: usize = 10;

pub struct FilteredList<T> {
    pub shown: Vec<T>,
    filter: String,
    match_count: usize,
    total_count: usize,
}

impl<T> FilteredList<T> {
    pub fn new(context: &RequestContext, mut items: Vec<T>, text: impl Fn(&T) -> String) -> Self {
        let filter = context.fields.get("filter").trim().to_lowercase();
        let total_count = items.len();
        items.retain(|item| text(item).to_lowercase().contains(&filter));
        let match_count = items.len();
        items.truncate(MAX_VISIBLE);
        Self { shown: items, filter, match_count, total_count }
    }

    pub fn is_source_empty(&self) -> bool {
        self.total_count == 0
    }

    pub fn render_filter(&self, label: &str) -> Html {
        html! {
            @if self.total_count > FILTER_THRESHOLD || !self.filter.is_empty() {
                form { input type="search" name="filter" value=(self.filter) placeholder="Filter" aria-label=(label); }
            }
        }
    }

    pub fn render_summary(&self) -> Html {
        html! {
            @if self.shown.len() < self.total_count {
                p.item.hint {
                    "Showing " (self.shown.len()) " of " (format_count(self.total_count as u64)) "."
                    @if self.shown.len() < self.match_count { " Filter to find the others." }
                }
            }
        }
    }
}
