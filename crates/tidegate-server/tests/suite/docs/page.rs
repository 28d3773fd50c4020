//! Extracts rules files and shell commands from a Markdown page, and compares command output.

/// The text that precedes a time-dependent value in command output.
const TIME_PREFIXES: [&str; 4] = ["Ms\":", "\"timestamp\":", "UntilReset\":", "retry-after: "];

pub enum Step {
    SetRules(String),
    Run(ShellCommand),
}

pub struct ShellCommand {
    pub text: String,
    /// The output that the page shows. It is empty if the page shows none.
    pub expected_output: String,
}

/// Returns the language and the content of each fenced code block.
pub fn parse_code_blocks(markdown: &str) -> impl Iterator<Item = (&str, &str)> {
    markdown.split("\n```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

/// Returns the lines outside fenced code blocks.
pub fn parse_prose_lines(markdown: &str) -> impl Iterator<Item = &str> {
    markdown.split("\n```").step_by(2).flat_map(str::lines)
}

/// Returns a step for each `yaml` block, and for each command in an `sh` or `console` block.
pub fn parse_steps(markdown: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for (language, block) in parse_code_blocks(markdown) {
        let prompt = match language {
            "sh" => "",
            "console" => "$ ",
            "yaml" => {
                steps.push(Step::SetRules(block.into()));
                continue;
            }
            _ => continue,
        };
        for line in block.replace("\\\n", "").lines() {
            if let Some(text) = line.strip_prefix(prompt) {
                let command = ShellCommand { text: text.into(), expected_output: String::new() };
                steps.push(Step::Run(command));
            } else if let Some(Step::Run(command)) = steps.last_mut() {
                command.expected_output.extend([line, "\n"]);
            } else {
                panic!("output precedes the first command: {line}");
            }
        }
    }
    steps
}

/// Returns whether `actual` equals `expected`, ignoring times. `…` in `expected` matches any text.
pub fn matches_output(actual: &str, expected: &str) -> bool {
    let actual = normalize_output(actual);
    let expected = normalize_output(expected);
    let Some((prefix, rest)) = expected.split_once('…') else { return actual == expected };
    let (infixes, suffix) = rest.rsplit_once('…').unwrap_or(("", rest));
    let Some(middle) = actual.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix))
    else {
        return false;
    };
    let skip_infix = |text, infix| str::split_once(text, infix).map(|(_, rest)| rest);
    infixes.split('…').try_fold(middle, skip_infix).is_some()
}

/// Converts CRLF to LF, and removes the value that follows each of `TIME_PREFIXES`.
fn normalize_output(output: &str) -> String {
    let mut normalized = output.trim().replace("\r\n", "\n");
    for prefix in TIME_PREFIXES {
        let mut segments: Vec<_> = normalized.split(prefix).collect();
        for segment in &mut segments[1..] {
            *segment = segment.trim_start_matches(|c| !matches!(c, ',' | '}' | '\n'));
        }
        normalized = segments.join(prefix);
    }
    normalized
}

#[test]
fn output_may_differ_only_in_times_and_elided_text() {
    let actual = r#"{"remaining":7,"resetMs":1200,"hold":"h1_abc"}"#;
    for (expected, should_match) in [
        (r#"{"remaining":7,"resetMs":5,"hold":"h1_…"}"#, true),
        (r#"{…"resetMs":5,…}"#, true),
        (r#"{"remaining":8,"resetMs":5,"hold":"h1_…"}"#, false),
        (r#"{"remaining":7,"hold":"h1_…"}"#, false),
        (r#"{"remaining":7,"resetMs":5}"#, false),
        (r#"{…"rule"…}"#, false),
    ] {
        assert_eq!(matches_output(actual, expected), should_match, "{expected}");
    }
}
