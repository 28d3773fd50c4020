//! An invalid attribute is a compile error whose span is the offending token.

#[test]
fn invalid_attributes_report_expected_errors() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
