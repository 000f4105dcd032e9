//! Chooses the provider through which an agent reaches its model, and finds the credential for it.

use std::{collections::HashSet, env, fs, io::ErrorKind};

use anyhow::{Context, bail};
use keyweir_config::{
    AddedProviders, Config,
    agent::{Agent, Login},
    policy::{Profile, Provider},
};
use serde_json::Value;

use super::home::UserFiles;
use crate::cli::output::{plain, tell};

/// Adds a provider for the agent, unless the user's flags and files have chosen one and given it its secret.
pub fn add_provider(
    agent: &Agent,
    files: &UserFiles,
    config: &Config,
    profile: &Profile,
    added: &mut AddedProviders,
) -> anyhow::Result<()> {
    let all: Vec<&Login> = agent.logins.iter().collect();
    let those = |is_named: &dyn Fn(&Login) -> bool| -> Vec<&Login> {
        all.iter().copied().filter(|login| is_named(login)).collect()
    };
    let mut named = those(&|login| profile.providers.iter().any(|provider| provider.name == login.provider));
    if named.is_empty() {
        if profile.providers.iter().any(|provider| serves(provider, agent)) {
            return Ok(());
        }
        // A file's provider holds the user's rules for the model, also where `-p` has picked others.
        named = those(&|login| config.providers.contains_key(&login.provider));
    }
    if let Some(login) = named.iter().find(|login| has_own_credential(config, login)) {
        added.entry(login.provider.clone()).or_default();
        return Ok(());
    }

    let candidates = if named.is_empty() { &all } else { &named };
    let found = present(candidates, files);
    let Some(login) = found.first() else {
        // As with a model server on this machine, to which the agent's own settings point.
        if named.is_empty() && profile.providers.iter().any(|provider| provider.dialect.is_some()) {
            return Ok(());
        }
        bail!(plain(&nothing_found(agent, candidates, files)).into_owned());
    };
    if let Some(other) = found.iter().find(|other| other.provider != login.provider).filter(|_| named.is_empty()) {
        let (title, used, unused, provider) = (&agent.title, &login.title, &other.title, &other.provider);
        tell(format_args!("{title} uses {used}; to use {unused} instead, pass -p {provider}"));
    }
    let settings = added.entry(login.provider.clone()).or_default();
    if !reads_login_file(login) {
        settings.insert("secret".into(), source(login, files).into());
    }
    Ok(())
}

/// Whether the provider is set up for this agent, as a gateway or another vendor's compatible API is.
fn serves(provider: &Provider, agent: &Agent) -> bool {
    let rules = &provider.rules;
    let placeholders = rules.env.iter().map(|variable| variable.0.as_str());
    let mut variables = placeholders.chain(rules.set_env.keys().map(|name| name.as_str()));
    variables.any(|variable| agent.provider_variables.iter().any(|known| known == variable))
}

fn has_own_credential(config: &Config, login: &Login) -> bool {
    ["secret", "oauth"].iter().any(|key| config.is_written(&["providers", login.provider.as_str(), key]))
}

/// Whether the built-in provider finds this login by itself, and refreshes it.
fn reads_login_file(login: &Login) -> bool {
    let file = keyweir_config::builtin::text(login.provider.as_str()).and_then(|text| text.parse::<toml::Table>().ok());
    file.is_some_and(|file| {
        file.get("providers").and_then(|all| all.get(login.provider.as_str())?.get("oauth")).is_some()
    })
}

/// The logins that hold a credential. A damaged file is reported, since a key would otherwise be billed unnoticed.
fn present<'a>(logins: &[&'a Login], files: &UserFiles) -> Vec<&'a Login> {
    let mut faults = Vec::new();
    let is_present = |login: &&Login| {
        holds_credential(login, files).unwrap_or_else(|error| {
            faults.push(format!("{error:#}"));
            false
        })
    };
    let found = logins.iter().copied().filter(is_present).collect();
    faults.dedup();
    faults.iter().for_each(|fault| tell(format_args!("warning: {}", plain(fault))));
    found
}

fn holds_credential(login: &Login, files: &UserFiles) -> anyhow::Result<bool> {
    let (Some(file), Some(field)) = (&login.file, &login.field) else {
        return Ok(login.variable.iter().flat_map(env::var).any(|value| !value.trim().is_empty()));
    };
    let path = files.path(file);
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        read => read.with_context(|| format!("cannot look for a login in {}", path.display()))?,
    };
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(false);
    }
    let json: Value = serde_json::from_str(text)
        .with_context(|| format!("cannot look for a login in {}, which is not JSON", path.display()))?;
    Ok(field.split('.').fold(&json, |value, key| &value[key]).as_str().is_some_and(|value| !value.is_empty()))
}

/// The login as a `secret` of the configuration.
fn source(login: &Login, files: &UserFiles) -> String {
    match (&login.file, &login.field) {
        (Some(file), Some(field)) => format!("file:{}#{field}", files.path(file).display()),
        _ => format!("env:{}", login.variable.as_deref().unwrap_or_default()),
    }
}

fn nothing_found(agent: &Agent, tried: &[&Login], files: &UserFiles) -> String {
    let place = |login: &&Login| match &login.file {
        Some(file) => files.path(file).display().to_string(),
        None => format!("${}", login.variable.as_deref().unwrap_or_default()),
    };
    // Two kinds of login may share a file.
    let mut seen = HashSet::new();
    let places = tried.iter().map(place).filter(|place| seen.insert(place.clone())).collect::<Vec<_>>().join(", ");
    match tried.first().filter(|_| tried.len() < agent.logins.len()) {
        Some(Login { provider, title, .. }) => {
            let other = agent.logins.iter().find(|login| holds_credential(login, files).unwrap_or(false));
            let hint = other.map(|other| format!("; to use {} instead, pass -p {}", other.title, other.provider));
            let hint = hint.unwrap_or_default();
            format!(
                "-p or the configuration names `{provider}`, which needs {title}, but there is none in {places}{hint}"
            )
        }
        None => format!("{} has no login and no key: there is none in {places}. {}", agent.title, agent.login_hint),
    }
}
