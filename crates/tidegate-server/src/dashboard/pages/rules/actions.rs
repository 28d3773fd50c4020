//! The form actions of the rule page.

use tidegate::admin::Expect;

use crate::dashboard::{ActionRedirect, PageError, RequestContext, urls};

pub async fn submit_form(context: &RequestContext) -> Result<ActionRedirect, PageError> {
    let admin = context.admin();
    let text = context.fields.get("text");
    let Some(name) = context.fields.find("name") else {
        let change = admin.put_rule(None, text, None, Expect::Absent).await?;
        return Ok(ActionRedirect::new(urls::RULES, "The rule is added.").with_warning(change));
    };
    let precondition = Expect::Version(context.fields.get("version").to_owned());
    let mut change = None;
    let message = match context.action() {
        "save" => {
            change = admin.put_rule(Some(name), text, None, precondition).await?;
            if change.is_some() { "The rule is saved." } else { "The rule is unchanged." }
        }
        "enforce" => {
            set_shadow(context, name, false, precondition).await?;
            "The rule is enforced."
        }
        "shadow" => {
            set_shadow(context, name, true, precondition).await?;
            "The rule is in shadow mode, and refuses no request."
        }
        "revert" => {
            change = admin.revert_rule(name, precondition).await?;
            "The rule is reverted to the rules file."
        }
        "delete" => {
            let change = admin.delete_rule(name, precondition).await?;
            let message = "The rule is deleted. You can undo that under Changes.";
            return Ok(ActionRedirect::new(urls::RULES, message).with_warning(change));
        }
        _ => return Err(PageError::not_found()),
    };
    Ok(ActionRedirect::new(urls::for_rule(name), message).with_warning(change))
}

async fn set_shadow(
    context: &RequestContext,
    name: &str,
    is_shadow: bool,
    precondition: Expect,
) -> Result<(), PageError> {
    // Each top-level key of the rule's YAML starts a line. `false` is explicit, because `defaults`
    // may differ.
    let admin = context.admin();
    let shadow = format!("shadow: {is_shadow}");
    let yaml = admin.rule(name).await?.yaml;
    let lines = yaml.lines().filter(|line| !line.starts_with("shadow:")).chain([&*shadow]);
    admin.put_rule(Some(name), &Vec::from_iter(lines).join("\n"), None, precondition).await?;
    Ok(())
}
