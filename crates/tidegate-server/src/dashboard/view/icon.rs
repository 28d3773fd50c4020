//! Line icons on a 24 by 24 grid.

use maud::{Html, html};

pub const CHART: &str = "M5 20v-7M10 20V5M15 20V10M20 20v-4";
pub const PERSON: &str = "M8 8a4 4 0 1 0 8 0a4 4 0 1 0-8 0M4.5 20c1-6.5 14-6.5 15 0";
pub const SLIDERS: &str = "M4 7h16M4 17h16M9 4v6M15 14v6";
pub const LIST: &str = "M4 6h1M4 12h1M4 18h1M9 6h11M9 12h11M9 18h11";
pub const BAN: &str = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M6 6l12 12";
pub const CLOCK: &str = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M12 7v5l3 2";
pub const SUCCESS: &str = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M8 12l3 3 5-6";
pub const ALERT: &str = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M12 7v6M12 16v1";
pub const INFO: &str = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M12 7v1M12 11v6";
pub const THEME: &str = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0M12 3v18M12 10l5-5M12 16l8-8";
pub const EXIT: &str = "M10 4H5v16h5M10 12h10M16 8l4 4-4 4";

pub fn render_icon(path_data: &str) -> Html {
    html! { svg.icon viewBox="0 0 24 24" aria-hidden="true" { path d=(path_data) {} } }
}
