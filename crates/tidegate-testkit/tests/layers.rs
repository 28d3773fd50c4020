//! Enforces which top-level modules of each crate may import each other.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use walkdir::WalkDir;

/// Each top-level module of a crate, and the modules that it may import.
type ImportTable = &'static [(&'static str, &'static [&'static str])];

/// Each crate's table, and the names at its root that any module may import.
const CRATES: [(&str, ImportTable, &[&str]); 3] = [
    ("tidegate-core", CORE_TABLE, &[]),
    ("tidegate", LIBRARY_TABLE, CORE_REEXPORTS),
    ("tidegate-server", SERVER_TABLE, &[]),
];

const CORE_TABLE: ImportTable = &[
    ("base", &[]),
    ("algorithm", &["base"]),
    ("store", &["base", "algorithm"]),
    ("policy", &["base", "store"]),
    ("lib", &[]),
];

const CORE_REEXPORTS: &[&str] = &[
    "Algorithm",
    "address",
    "algorithm",
    "arena",
    "attribute_slot",
    "check",
    "clock",
    "decision",
    "digest",
    "error",
    "generate_nonce",
    "key",
    "lock",
    "policy",
    "random_u128",
    "redact",
];

const LIBRARY_TABLE: ImportTable = &[
    ("policy", &[]),
    ("runtime", &[]),
    ("loopback", &[]),
    ("seal", &[]),
    ("state_file", &[]),
    ("usage_loss", &[]),
    ("sql", &[]),
    ("store", &["runtime", "sql", "state_file", "usage_loss"]),
    ("limiter", &["runtime", "store"]),
    ("gate", &["runtime", "seal", "store", "usage_loss"]),
    ("database", &["gate", "runtime", "seal", "sql", "state_file", "store"]),
    ("telemetry", &["gate", "runtime", "store", "usage_loss"]),
    ("http", &["gate", "runtime"]),
    ("jwt", &["loopback", "runtime"]),
    ("macro_support", &["gate", "http"]),
    ("config", &["database", "jwt", "store", "telemetry"]),
    ("admin", &["config", "database", "gate", "runtime", "seal", "store", "usage_loss"]),
    ("setup", &["config", "database", "gate", "runtime", "store", "telemetry"]),
    ("internal", &["config", "gate", "http", "loopback", "sql"]),
    ("lib", &[]),
];

const SERVER_TABLE: ImportTable = &[
    ("base", &[]),
    ("rules", &["base"]),
    ("web", &["base"]),
    ("api", &["base", "web"]),
    ("admin", &["base", "web"]),
    ("dashboard", &["base", "web"]),
    ("envoy", &["base", "web"]),
    ("replay", &["base", "rules", "web"]),
    ("rule_tests", &["base", "rules"]),
    ("app", &["base", "rules", "web", "api", "admin", "dashboard", "envoy"]),
    ("cli", &["base", "rules", "web", "envoy", "replay", "rule_tests", "app"]),
    ("main", &["cli"]),
];

/// Splits `source` into identifiers and punctuation characters, without its comment lines.
fn tokenize(source: &str) -> Vec<&str> {
    let is_identifier = |character: char| character.is_alphanumeric() || character == '_';
    let mut tokens = Vec::new();
    for line in source.lines().filter(|line| !line.trim_start().starts_with("//")) {
        let mut rest = line.trim_start();
        while let Some(first) = rest.chars().next() {
            let length = rest.find(|character| !is_identifier(character)).unwrap_or(rest.len());
            let (token, tail) = rest.split_at(length.max(first.len_utf8()));
            tokens.push(token);
            rest = tail.trim_start();
        }
    }
    tokens
}

/// Adds the top-level modules named by `tokens`, which continue a path from a module at `depth`.
fn collect_modules<'a>(tokens: &[&'a str], depth: usize, modules: &mut BTreeSet<&'a str>) {
    match tokens {
        ["super", ":", ":", rest @ ..] => collect_modules(rest, depth.saturating_sub(1), modules),
        ["{", ..] => {
            let mut nesting = 0;
            for (index, &token) in tokens.iter().enumerate() {
                nesting += i32::from(token == "{") - i32::from(token == "}");
                if nesting == 0 {
                    break;
                }
                if nesting == 1 && matches!(token, "{" | ",") && tokens[index + 1] != "}" {
                    collect_modules(&tokens[index + 1..], depth, modules);
                }
            }
        }
        [name, ..] if depth == 0 => _ = modules.insert(name),
        _ => {}
    }
}

/// Returns the imports that `table` forbids. `path` is relative to `src`.
fn find_forbidden_imports<'a>(table: ImportTable, path: &Path, source: &'a str) -> Vec<&'a str> {
    let path = path.with_extension("");
    let segments = Vec::from_iter(path.iter().filter(|&segment| segment != "mod"));
    let (module, allowed) = (table.iter().find(|(name, _)| segments[0] == *name))
        .unwrap_or_else(|| panic!("{} is missing from its crate's import table", path.display()));
    let tokens = tokenize(source);
    let mut imported = BTreeSet::new();
    // For each open brace, whether it is that of an inline module.
    let mut braces = Vec::new();
    for index in 0..tokens.len() {
        match &tokens[index..] {
            ["{", ..] => braces.push(index >= 2 && tokens[index - 2] == "mod"),
            ["}", ..] => _ = braces.pop(),
            ["crate", ":", ":", rest @ ..] => collect_modules(rest, 0, &mut imported),
            rest @ ["super", ":", ":", ..] => {
                let depth = segments.len() + braces.iter().filter(|&&is_module| is_module).count();
                collect_modules(rest, depth, &mut imported);
            }
            _ => {}
        }
    }
    imported.into_iter().filter(|name| name != module && !allowed.contains(name)).collect()
}

#[test]
fn every_source_file_follows_the_import_table() {
    let mut violations = Vec::new();
    for (crate_name, table, reexports) in CRATES {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(crate_name).join("src");
        let paths = WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
        let paths = Vec::from_iter(paths.filter(|path| path.extension() == Some("rs".as_ref())));
        assert!(paths.len() > table.len());
        for path in paths {
            let source = fs::read_to_string(&path).unwrap();
            let imports = find_forbidden_imports(table, path.strip_prefix(&root).unwrap(), &source);
            for import in imports.into_iter().filter(|import| !reexports.contains(import)) {
                violations.push(format!("{} must not import `{import}`", path.display()));
            }
        }
    }
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

#[test]
fn import_tables_are_acyclic() {
    for (_, table, _) in CRATES {
        for (index, (module, allowed)) in table.iter().enumerate() {
            let is_earlier = |name| table[..index].iter().any(|(earlier, _)| earlier == name);
            assert!(allowed.iter().all(is_earlier), "{module} may import only earlier rows");
        }
    }
}

#[test]
fn forbidden_imports_are_detected_in_every_path_form() {
    for (path, source, expected) in [
        ("api/check.rs", "use crate::admin::Document;", &["admin"][..]),
        ("web/mod.rs", "fn f() { crate::app::run() }", &["app"]),
        ("api/mod.rs", "use crate::{web::{A, B}, envoy,\n admin::C,\n};", &["admin", "envoy"]),
        ("api/mod.rs", "use super::dashboard;", &["dashboard"]),
        ("api/audit/read.rs", "use super::super::super::envoy;", &["envoy"]),
        ("api/check.rs", "use super::{auth, super::replay};", &["replay"]),
        ("api/mod.rs", "mod tests { use super::super::cli; }", &["cli"]),
        ("api/mod.rs", "use crate::*;", &["*"]),
        ("api/mod.rs", "mod tests { use super::*; }\n// crate::admin", &[]),
        ("api/check.rs", "use super::auth; use crate::{api, base, web::State};", &[]),
    ] {
        assert_eq!(
            find_forbidden_imports(SERVER_TABLE, Path::new(path), source),
            expected,
            "{path}: {source}"
        );
    }
}
