//! A provider's `databases`, `statements` and `ask_statements`, applied to what has been read.

use keyweir_config::{
    policy::Provider,
    refusal::{Reason, Refusal},
    schema::StatementKind,
};

use super::Summary;
use crate::text::label;

pub fn check_database(provider: &Provider, database: &str) -> Result<(), Refusal> {
    provider.check_layers(|layer| {
        if layer.rules.databases.iter().any(|listed| listed == database) {
            return Ok(());
        }
        let message = format!("`databases` of `{}` does not list \"{}\"", layer.name, label(database));
        Err(Reason::StatementNotAllowed.refuse(message).by_rule("databases"))
    })
}

/// Returns the reason for a warning, if only `--warn` lets the statements through. That never lifts a `narrow`.
pub fn check_statements(provider: &Provider, summary: &Summary, has_warn: bool) -> Result<Option<Reason>, Refusal> {
    if let Some(why) = &summary.unreadable_code {
        let refusal = Reason::StatementNotAllowed.refuse(format!("{why}, and `unreadable_code` is not set"));
        let refusal = refusal.by_rule("unreadable_code");
        provider.check_layers(|layer| if layer.rules.unreadable_code { Ok(()) } else { Err(refusal.clone()) })?;
    }
    let (mut may_warn, mut warning) = (has_warn, None);
    provider.check_layers(|layer| {
        let checked = check_layer(layer, summary);
        if std::mem::take(&mut may_warn) {
            warning = checked.err().map(|refusal| refusal.reason);
            return Ok(());
        }
        checked
    })?;
    Ok(warning)
}

/// Whether the provider's connections are held to read-only transactions.
pub fn is_read_only(provider: &Provider, has_warn: bool) -> bool {
    let enforced: Vec<_> = provider.layers().skip(usize::from(has_warn)).collect();
    let Some(listed) = enforced.iter().find_map(|layer| layer.rules.statements.as_ref()) else { return false };
    let mut allowed = listed.iter().filter(|kind| enforced.iter().all(|layer| allows(layer, **kind)));
    allowed.all(|kind| *kind == StatementKind::Select)
}

/// What a person must approve before the statements run.
pub fn approval_scope(provider: &Provider, summary: &Summary) -> Option<String> {
    let asked = summary.kinds.iter().filter(|kind| provider.rules.ask_statements.contains(kind));
    let asked: Vec<_> = asked.map(|kind| format!("\"{kind}\"")).collect();
    (!asked.is_empty()).then(|| format!("{} of `{}`", asked.join(" and "), provider.name))
}

pub fn read_only_refusal() -> Refusal {
    let message = "only \"select\" is allowed, so every transaction stays read-only; if a driver asks for READ WRITE, \
                   turn on its read-only option";
    Reason::StatementNotAllowed.refuse(message).by_rule("read_only")
}

fn check_layer(layer: &Provider, summary: &Summary) -> Result<(), Refusal> {
    let missing = summary.kinds.iter().filter(|kind| !allows(layer, **kind));
    let missing: Vec<_> = missing.map(|kind| format!("\"{kind}\"")).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("`statements` of `{}` does not list {}", layer.name, missing.join(" or "));
    Err(Reason::StatementNotAllowed.refuse(message).by_rule("statements"))
}

fn allows(layer: &Provider, kind: StatementKind) -> bool {
    layer.rules.statements.as_ref().is_none_or(|listed| listed.contains(&kind))
}
