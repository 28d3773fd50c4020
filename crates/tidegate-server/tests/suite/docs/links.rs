//! Relative links and anchors resolve, and the README links to every page.

use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::{list_doc_pages, page};
use crate::services::{self, ROOT};

/// Returns the destinations of the inline links and images in `markdown`.
fn parse_links(markdown: &str) -> impl Iterator<Item = &str> {
    page::parse_prose_lines(markdown)
        .flat_map(|line| line.split("](").skip(1))
        .filter_map(|rest| rest.split_once(')'))
        .map(|(destination, _)| destination)
}

/// Returns the anchors that GitHub generates for the headings in `markdown`.
fn parse_anchors(markdown: &str) -> impl Iterator<Item = String> {
    page::parse_prose_lines(markdown).filter(|line| line.starts_with('#')).map(|heading| {
        let title = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    })
}

/// Returns the relative links in the file at `page_path` whose file or anchor does not exist.
fn find_broken_links(page_path: &Path) -> Vec<String> {
    let is_resolvable = |link: &str| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target =
            if file.is_empty() { page_path.into() } else { page_path.with_file_name(file) };
        if anchor.is_empty() {
            return target.exists();
        }
        fs::read_to_string(target)
            .is_ok_and(|markdown| parse_anchors(&markdown).any(|candidate| candidate == anchor))
    };
    let markdown = fs::read_to_string(page_path).unwrap();
    // A colon marks an absolute URL or a rustdoc path.
    let relative_links = parse_links(&markdown).filter(|link| !link.contains(':'));
    relative_links.filter(|link| !is_resolvable(link)).map(String::from).collect()
}

/// Returns the repository's Markdown files, excluding hidden, build and dependency directories.
fn list_markdown_files() -> Vec<PathBuf> {
    let entries = WalkDir::new(ROOT).min_depth(1).into_iter().filter_entry(|entry| {
        let name = entry.file_name().to_string_lossy();
        !name.starts_with('.') && name != "target" && name != "node_modules"
    });
    entries
        .map(|entry| entry.unwrap().into_path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .collect()
}

#[test]
fn relative_links_and_anchors_resolve() {
    let files = list_markdown_files();
    assert!(files.len() > list_doc_pages().len(), "too few Markdown files: {files:?}");
    let mut broken_links = Vec::new();
    for path in &files {
        let name = path.strip_prefix(ROOT).unwrap().display();
        broken_links.extend(find_broken_links(path).iter().map(|link| format!("{name}: {link}")));
    }
    assert!(broken_links.is_empty(), "broken links:\n{}", broken_links.join("\n"));
}

#[test]
fn missing_files_and_anchors_are_detected() {
    let directory = tempfile::tempdir().unwrap();
    let page_path = directory.path().join("page.md");
    let markdown = "# The `max_keys` limit: 429
[valid](#the-max_keys-limit-429), [valid](page.md), [external](https://example.org/a#b)
[no file](absent.md), [no anchor](page.md#absent), [not a heading](#comment)
```sh
# comment
echo '[not a link](ignored.md)'
```";
    fs::write(&page_path, markdown).unwrap();
    assert_eq!(find_broken_links(&page_path), ["absent.md", "page.md#absent", "#comment"]);
}

#[test]
fn readme_links_to_every_doc_page() {
    let readme = services::read_repository_file("README.md");
    let mut unlisted_pages = list_doc_pages();
    unlisted_pages.retain(|path| !parse_links(&readme).any(|link| link == path));
    assert!(unlisted_pages.is_empty(), "README.md does not link to {unlisted_pages:?}");
}
