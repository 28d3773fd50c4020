//! The dashboard's URLs. Names and values go in the query, where `..` and `/` have no meaning.

pub const OVERVIEW: &str = "/dashboard";
pub const LIVE: &str = "/dashboard/live";
pub const ASSETS: &str = "/dashboard/assets/";
pub const SIGN_IN: &str = "/dashboard/sign-in";
pub const SIGN_OUT: &str = "/dashboard/sign-out";
pub const CUSTOMERS: &str = "/dashboard/customers";
pub const CUSTOMER: &str = "/dashboard/customer";
pub const RULES: &str = "/dashboard/rules";
pub const RULE: &str = "/dashboard/rule";
pub const LISTS: &str = "/dashboard/lists";
pub const BANS: &str = "/dashboard/bans";
pub const CHANGES: &str = "/dashboard/changes";

pub fn is_dashboard_path(path: &str) -> bool {
    path.strip_prefix(OVERVIEW).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn with_query<'a>(path: &str, query: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
    format!("{path}?{query}")
}

pub fn for_rule(name: &str) -> String {
    with_query(RULE, [("name", name)])
}
