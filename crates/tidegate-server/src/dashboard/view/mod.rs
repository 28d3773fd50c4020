//! The components of the pages. Every template escapes its input, and none receives raw HTML.

pub mod chart;
mod components;
mod filtered_list;
mod format;
mod icon;
mod layout;
mod text;

pub use components::{
    Scope, Tone, render_badge, render_banner, render_card, render_diff, render_duration_select,
    render_empty, render_heading, render_next_link, render_prose,
};
pub use filtered_list::FilteredList;
pub use format::{
    format_count, format_duration, format_percent, format_rate, format_seconds, format_time_of_day,
    render_refusal_counts, render_relative_time,
};
pub use layout::{Page, Section, render_brand, render_document, render_rejection};
pub use text::{finalize_html, render_name};
