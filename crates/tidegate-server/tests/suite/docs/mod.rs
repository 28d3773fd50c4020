//! Tests of the README and the pages under `docs/`.

mod commands;
mod links;
mod page;
mod preconditions;
mod reference;

use std::fs;

use crate::services::ROOT;

/// Returns the paths of the Markdown files in `docs/`, relative to the repository's root.
fn list_doc_pages() -> Vec<String> {
    let entries = fs::read_dir(format!("{ROOT}/docs")).unwrap();
    entries
        .map(|entry| format!("docs/{}", entry.unwrap().file_name().display()))
        .filter(|path| path.ends_with(".md"))
        .collect()
}
