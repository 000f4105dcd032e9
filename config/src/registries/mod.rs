//! Registry providers with no `hosts`: their indexes come from the user's own settings of pip, uv, npm and cargo.
//!
//! Each index becomes a provider, since each may have its own login. The first keeps the name, and the others get a
//! number after it.

mod cargo;
mod index;
mod npm;
mod pip;
mod python;
mod settings;
mod tool_default;
mod uv;

use std::{collections::BTreeMap, sync::Arc};

use self::{
    index::{Index, Login},
    settings::Settings,
};
use crate::{
    endpoint::Endpoint,
    found_index::{FoundIndex, ToolSetup},
    host::HostPattern,
    protocol::Protocol,
    schema::ProviderRules,
    source::{SecretRef, Source},
    values::{Name, Variable},
};

/// What one family of tools is set to use.
#[derive(Default)]
struct Found {
    /// The main index comes first.
    indexes: Vec<Index>,
    variables: BTreeMap<String, String>,
    files: Vec<(&'static str, String)>,
}

/// The provider as it is, or, if it leaves its hosts to the user's settings, one for each index there.
pub(crate) fn with_indexes(name: &Name, mut rules: ProviderRules) -> Result<Vec<(Name, ProviderRules)>, String> {
    if rules.protocol() == Some(Protocol::Npm) {
        npm::turn_off_refused_extras(&mut rules)?;
    }
    let has_tool_settings = matches!(rules.protocol(), Some(Protocol::Pypi | Protocol::Npm | Protocol::Crates));
    if has_tool_settings && rules.hosts.is_empty() && rules.dialect.as_ref() == Some(name) {
        return providers(name, &rules).map_err(|why| format!("provider `{name}`: {why}"));
    }
    Ok(vec![(name.clone(), rules)])
}

fn providers(name: &Name, rules: &ProviderRules) -> Result<Vec<(Name, ProviderRules)>, String> {
    let mut settings = Settings::of_user();
    let found = match rules.protocol() {
        Some(Protocol::Pypi) => python::find(&mut settings),
        Some(Protocol::Npm) => npm::find(&mut settings),
        _ => cargo::find(&mut settings),
    };
    let Found { indexes, variables, files } =
        found.map_err(|why| format!("{why}; correct that, or name the hosts, as in `-p {name}=HOST,HOST`"))?;
    let mut indexes = index::merged(indexes);
    for index in indexes.iter_mut().filter(|index| !index.url.tls && index.login.is_some()) {
        index.login = None;
        settings.warn(format!("the login for {} is left out, since a secret is sent over HTTPS only", index.url));
    }
    if rules.has_credential() && indexes.first().is_some_and(|index| index.is_default) {
        return Err("it has a secret, and your settings name no index, so the public one would get that".into());
    }
    let setup = Arc::new(ToolSetup { files, ..settings.finish() });
    let mut shared = rules.clone();
    for (variable, value) in variables {
        shared.set_env.entry(variable.parse()?).or_insert(value);
    }
    let mut providers = Vec::new();
    for (number, index) in (1..).zip(indexes) {
        let mut own = shared.clone();
        let mut own_name = name.clone();
        if number > 1 {
            own_name = format!("{name}-{number}").parse()?;
            // The user's own secret is for the main index.
            own = ProviderRules { secret: None, oauth: None, always_inject: false, env: Vec::new(), ..own };
        }
        let found = FoundIndex {
            url: index.url.clone(),
            owner: name.clone(),
            is_default: index.is_default,
            setup: setup.clone(),
        };
        providers.push((own_name, with_login(at_index(own, found)?, index)));
    }
    Ok(providers)
}

/// Holds the provider to the index's own path, since the rest of its host may be another service with the same login.
fn at_index(mut rules: ProviderRules, index: FoundIndex) -> Result<ProviderRules, String> {
    let narrowed = |rule: Endpoint| match rule.as_str().strip_suffix(" /**") {
        Some(method) => format!("{method} {}/**", index.path()).parse(),
        None => Ok(rule),
    };
    rules.allow = rules.allow.into_iter().map(narrowed).collect::<Result<_, _>>()?;
    rules.hosts = vec![HostPattern { host: index.url.host.clone(), below: false, port: Some(index.url.port) }];
    rules.index_path = index.path().into();
    rules.found_index = Some(index);
    Ok(rules)
}

fn with_login(mut rules: ProviderRules, index: Index) -> ProviderRules {
    if let Some(Login { place, secret }) = index.login.filter(|_| !rules.has_credential()) {
        rules.secret = Some(SecretRef { source: Source::ToolSettings(secret), field: None });
        rules.inject = vec![place];
        rules.always_inject = true;
    }
    if rules.has_credential() {
        rules.env.extend(index.token_variable.map(Variable));
    }
    rules
}
