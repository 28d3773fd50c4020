//! Tests `Gate::install`. It is a separate binary because a process can install only one gate.

use tidegate::policy::{By, Policy, Rule};
use tidegate::{Gate, RateLimited, rate_limit};

#[rate_limit(rule = "sms", key = phone, engine = local)]
fn send_code(phone: &str) -> Result<(), RateLimited> {
    Ok(())
}

#[test]
fn functions_use_the_installed_gate() {
    let rule = Rule::new("sms", By::new(["user"]).unwrap(), "1/1h".parse().unwrap()).unwrap();
    let gate = Gate::builder().policy(Policy::builder().rule(rule).unwrap().build()).build();
    gate.install().unwrap();
    assert_eq!(["a", "a", "b"].map(|phone| send_code(phone).is_ok()), [true, false, true]);
    assert!(gate.install().is_err());
}
