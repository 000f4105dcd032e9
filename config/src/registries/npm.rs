//! npm's settings: its variables, `~/.npmrc`, and the global `npmrc`.

use std::{collections::BTreeMap, env, path::PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;

use super::{
    Found,
    index::{Index, Login, without_logins},
    settings::{Setting, Settings, at_home},
    tool_default,
};
use crate::{
    endpoint::Endpoint,
    found_index::NPM_FILE,
    glob::any_matches,
    schema::ProviderRules,
    values::{Place, Url},
};

const PREFIX: &str = "npm_config_";
/// The keys that hold a login, alone or after `//HOST/PATH:`.
const LOGIN_KEYS: [&str; 4] = ["_authToken", "_auth", "_password", "key"];

const UPDATE_CHECK_VARIABLE: &str = "npm_config_update_notifier";
const AUDIT_VARIABLE: &str = "npm_config_audit";
const AUDIT_PATH: [&str; 6] = ["-", "npm", "v1", "security", "advisories", "bulk"];

type Values = BTreeMap<String, Setting>;

pub(super) fn find(settings: &mut Settings) -> Result<Found, String> {
    // What is there first wins.
    let mut values = in_variables(settings);
    let usual = at_home(".npmrc");
    let named = values.get("userconfig").and_then(|file| settings.path_in(&file.origin));
    if named.is_some() && named != usual {
        // npm does not use it then, but it may hold a login.
        read_file(settings, usual.clone(), &mut Values::new())?;
    }
    read_file(settings, named.or(usual), &mut values)?;
    let global = global_file(settings, &values);
    read_file(settings, global, &mut values)?;

    let main = values.get("registry").map(|main| Index::parse(&main.value, &main.origin)).transpose()?;
    let mut main = main.map_or_else(|| tool_default::ask(settings, tool_default::NPM), Ok)?;
    // Older versions of npm took a login with no host for the main registry's.
    let unscoped = || login_with_prefix(&values, "").filter(|_| !main.is_default);
    main.login = login_for(&values, &main.url).or(main.login.clone()).or_else(unscoped);
    let variables = ["npm_config_registry", "NPM_CONFIG_REGISTRY"].map(|name| (name.into(), main.url.to_string()));
    let mut found = Found { indexes: vec![main], variables: variables.into(), files: Vec::new() };

    let mut scopes = String::new();
    for (key, setting) in values.iter().filter(|(key, _)| key.starts_with('@') && key.ends_with(":registry")) {
        let Some(mut index) = settings.extra_index(&setting.value, &setting.origin) else { continue };
        index.login = login_for(&values, &index.url).or(index.login);
        scopes += &format!("{key}={}\n", index.url);
        found.indexes.push(index);
    }
    if !scopes.is_empty() {
        found.files.push((NPM_FILE, scopes));
    }
    Ok(found)
}

/// With an install, npm sends an audit and looks for a newer npm. What the rules would refuse of that is turned off.
pub(super) fn turn_off_refused_extras(rules: &mut ProviderRules) -> Result<(), String> {
    let path = AUDIT_PATH.map(|segment| segment.as_bytes().into());
    // A registry may lie below a path of its own.
    let permits = |rule: &Endpoint| rule.permits(&Method::POST, &path) || rule.as_str().contains("/-/npm/");
    if !rules.allow.iter().chain(&rules.extra_allow).any(permits) {
        turn_off(rules, AUDIT_VARIABLE)?;
    }
    let is_listed = rules.packages.as_ref().is_none_or(|packages| any_matches(packages, "npm"));
    if !is_listed || any_matches(&rules.deny_packages, "npm") {
        turn_off(rules, UPDATE_CHECK_VARIABLE)?;
    }
    Ok(())
}

/// Sets one of npm's variables to `false`, unless the user has chosen.
fn turn_off(rules: &mut ProviderRules, variable: &str) -> Result<(), String> {
    let is_configured = rules.set_env.keys().any(|name| name.as_str().eq_ignore_ascii_case(variable));
    let is_wanted = env::vars_os().any(|(name, value)| name.eq_ignore_ascii_case(variable) && value != "false");
    if !is_configured && !is_wanted {
        rules.set_env.insert(variable.parse()?, "false".into());
    }
    Ok(())
}

fn in_variables(settings: &mut Settings) -> Values {
    settings.withhold_logins(PREFIX, is_login_key);
    // `npm run` and `npx` put the project's own settings into variables, always in lower case.
    let is_under_npm = settings.variable("npm_execpath").is_some();
    let mut values = Values::new();
    for (key, setting) in settings.variables_with(PREFIX) {
        if is_under_npm && setting.origin.starts_with(PREFIX) && !key.starts_with("//") {
            continue;
        }
        let key = match key.chars().next() {
            Some('/') => key,
            Some('_') => key.to_lowercase(),
            _ => key.to_lowercase().replace('_', "-"),
        };
        values.insert(key, setting);
    }
    values
}

/// Adds the file's settings to `values`, and has the workload see the file without its logins.
fn read_file(settings: &mut Settings, path: Option<PathBuf>, values: &mut Values) -> Result<(), String> {
    let Some(path) = path else { return Ok(()) };
    let Some(text) = settings.read(&path)? else { return Ok(()) };
    let (mut own, mut copy) = (Values::new(), String::new());
    let mut is_in_section = false;
    for line in text.split_inclusive('\n') {
        let content = line.trim();
        let (key, value) = content.split_once('=').map_or((content, ""), |(key, value)| (key.trim(), unquoted(value)));
        // A login that is commented out may still be good.
        let is_login = is_login_key(key.trim_start_matches(['#', ';', ' ']));
        if !is_login {
            copy += line;
        }
        is_in_section |= content.starts_with('[');
        if is_in_section || content.starts_with(['#', ';']) {
            continue;
        }
        let (expanded, variables) = expand(settings, value);
        if is_login {
            variables.iter().for_each(|variable| settings.withhold(variable));
            settings.note_secret(&expanded);
        }
        settings.note_logins_in(&expanded);
        if !expanded.is_empty() {
            own.insert(
                expand(settings, unquoted(key)).0,
                Setting { value: expanded, origin: path.display().to_string() },
            );
        }
    }
    settings.show_instead(&path, &text, without_logins(&copy));
    own.append(values);
    *values = own;
    Ok(())
}

/// It is below npm's prefix, which is where Node is installed unless a setting says otherwise.
fn global_file(settings: &Settings, values: &Values) -> Option<PathBuf> {
    let path_of = |key: &str| {
        let value = &values.get(key)?.value;
        value.strip_prefix("~/").map_or_else(|| Some(value.into()), at_home)
    };
    let of_node = || {
        let path = env::var_os("PATH")?;
        let mut places = env::split_paths(&path).filter(|place| !settings.is_in_project(place));
        let node = places.find_map(|place| place.join("node").canonicalize().ok())?;
        Some(node.parent()?.parent()?.to_owned())
    };
    let usual = path_of("prefix").or_else(of_node).map(|prefix| prefix.join("etc/npmrc"));
    // Distributions move it to /etc.
    path_of("globalconfig").or(usual.filter(|path| path.is_file())).or(Some("/etc/npmrc".into()))
}

/// A value without its quotes, or else without a comment after it.
fn unquoted(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote: char| value.strip_prefix(quote)?.rsplit_once(quote).map(|(inside, _)| inside);
    inside('"').or_else(|| inside('\'')).unwrap_or_else(|| value.split(['#', ';']).next().unwrap_or_default().trim())
}

/// Puts in the value of each `${NAME}`, and returns those names too. A variable that is not set counts as empty.
fn expand(settings: &Settings, mut text: &str) -> (String, Vec<String>) {
    let (mut expanded, mut names) = (String::new(), Vec::new());
    while let Some((before, rest)) = text.split_once("${")
        && let Some((name, after)) = rest.split_once('}')
    {
        let name = name.trim_end_matches('?');
        expanded += before;
        expanded.extend(settings.variable(name).map(|variable| variable.value));
        names.push(name.into());
        text = after;
    }
    (expanded + text, names)
}

fn is_login_key(key: &str) -> bool {
    let last = key.trim_matches(['"', '\'']).rsplit(':').next().unwrap_or_default();
    LOGIN_KEYS.iter().any(|known| known.eq_ignore_ascii_case(last))
}

/// The login for the registry's own path, or else for the nearest path above it.
fn login_for(values: &Values, url: &Url) -> Option<Login> {
    let is_usual_port = url.port == if url.tls { 443 } else { 80 };
    let authority = if is_usual_port { url.host.to_string() } else { format!("{}:{}", url.host, url.port) };
    let whole = format!("{authority}{}/", url.uri.path().trim_end_matches('/'));
    let mut places = whole.rmatch_indices('/').flat_map(|(slash, _)| [&whole[..=slash], &whole[..slash]]);
    places.find_map(|place| login_with_prefix(values, &format!("//{place}:")))
}

fn login_with_prefix(values: &Values, prefix: &str) -> Option<Login> {
    let get = |key: &str| values.get(&format!("{prefix}{key}"));
    let decoded = |setting: &Setting| String::from_utf8(BASE64_STANDARD.decode(&setting.value).ok()?).ok();
    if let Some(token) = get("_authToken") {
        return Some(Login::new(Place::Bearer, &token.value, &token.origin));
    }
    if let Some(login) = get("_auth") {
        return Some(Login::new(Place::Basic, &decoded(login)?, &login.origin));
    }
    let (user, password) = get("username").zip(get("_password"))?;
    Some(Login::basic(&user.value, &decoded(password)?, &password.origin))
}
