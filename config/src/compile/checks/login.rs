//! Checks of the providers that the gateway logs in to: those in the modes "postgres" and "ssh".

use super::{Fault, filter_keys, need, ssh};
use crate::schema::{Mode, ProviderRules};

/// A key of one of these modes would do nothing in another.
pub(super) fn keys_fit_mode(rules: &ProviderRules) -> Result<(), Fault> {
    need(rules.user.is_none() || rules.mode.is_login(), "user", "`user` needs the mode \"postgres\" or \"ssh\"")?;
    for (mode, keys) in [(Mode::Postgres, postgres_keys(rules)), (Mode::Ssh, ssh::keys(rules))] {
        for (key, is_set) in keys {
            need(!is_set || rules.mode == mode, key, &format!("`{key}` needs `mode = \"{}\"`", mode.as_str()))?;
        }
    }
    Ok(())
}

pub(super) fn provider(rules: &ProviderRules) -> Result<(), Fault> {
    let mode = rules.mode.as_str();
    for (key, is_set) in http_keys(rules).into_iter().chain(filter_keys(rules)) {
        need(!is_set, key, &format!("`{key}` is for HTTP, and could not be applied in mode \"{mode}\""))?;
    }
    let has_ports = rules.hosts.iter().all(|host| host.port.is_some());
    let sample = if rules.mode == Mode::Ssh { "build.internal:22" } else { "db.internal:5432" };
    need(has_ports, "hosts", &format!("in mode \"{mode}\" each host has a port, as in \"{sample}\""))?;

    let user = rules.user.as_deref().unwrap_or_default();
    need(!user.is_empty(), "mode", "name the `user` that the gateway logs in as")?;
    need(!user.contains(char::is_control), "user", "`user` has a control character")?;

    let method = rules.mode.login_method().unwrap_or_default();
    let can_match = rules.ask.iter().all(|rule| rule.method().is_none_or(|own| own == method));
    need(can_match, "ask", &format!("in mode \"{mode}\" a rule's method is {method}, as in \"{method} /**\""))?;
    super::variables(rules)?;
    if rules.mode == Mode::Ssh { ssh::provider(rules) } else { postgres(rules) }
}

/// The keys that only HTTP can apply, beside the filter's, and whether each is set.
fn http_keys(rules: &ProviderRules) -> [(&'static str, bool); 9] {
    [
        ("allow", !rules.allow.is_empty()),
        ("deny", !rules.deny.is_empty()),
        ("base_url", rules.base_url.is_some()),
        ("oauth", rules.oauth.is_some()),
        ("aws", rules.aws.is_some()),
        ("inject", !rules.inject.is_empty()),
        ("always_inject", rules.always_inject),
        ("own_credentials", !rules.own_credentials.is_empty()),
        ("download_hosts", !rules.download_hosts.is_empty()),
    ]
}

/// The keys of the mode "postgres", and whether each is set.
fn postgres_keys(rules: &ProviderRules) -> Vec<(&'static str, bool)> {
    vec![
        ("databases", !rules.databases.is_empty()),
        ("ask_statements", !rules.ask_statements.is_empty()),
        ("statements", rules.statements.is_some()),
        ("unreadable_code", rules.unreadable_code),
        ("tls", rules.tls.is_some()),
    ]
}

fn postgres(rules: &ProviderRules) -> Result<(), Fault> {
    need(rules.secret.is_some(), "mode", "name the password's `secret`")?;
    need(!rules.databases.is_empty(), "mode", "name the `databases` that may be opened")?;
    let is_exact = |name: &String| (1..64).contains(&name.len()) && !name.contains(['*', '\0']);
    need(rules.databases.iter().all(is_exact), "databases", "write each database's exact name, of 1 to 63 bytes")?;
    need(!rules.env.is_empty(), "mode", "name the placeholder's variable, as in `env = [\"PGPASSWORD\"]`")?;
    let allows_some = rules.statements.as_ref().is_none_or(|kinds| !kinds.is_empty());
    need(allows_some, "statements", "it allows nothing: list a kind, or leave `statements` out to allow all")?;
    need(rules.dialect.is_none(), "dialect", "the mode \"postgres\" takes no `dialect`")
}
