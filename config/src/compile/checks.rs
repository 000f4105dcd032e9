//! Settings that are each well formed but do not go together. A setting that would have no effect is an error.

mod login;
mod ssh;

use crate::{
    dialect::Dialect,
    protocol::Protocol,
    schema::{File, Grant, Mode, OAuth, Price, ProviderRules, ServerTools},
    source::{SecretRef, Source},
    values::{Name, Place},
};

/// The key at fault and what is wrong with it.
type Fault = (&'static str, String);

pub(super) fn provider(name: &Name, rules: &ProviderRules, dialect: Option<&Dialect>) -> Result<(), Fault> {
    if rules.hosts.is_empty() && !rules.hosts_hint.is_empty() {
        let hint = &rules.hosts_hint;
        let what = if rules.protocol().is_some() { "your registry or mirror" } else { "the host" };
        return Err(("hosts", format!("name {what}, in `hosts` or as `-p {name}=HOST,HOST`: {hint}")));
    }
    protocol(rules)?;
    if rules.hosts.is_empty() {
        return Err(("hosts", format!("it names no `hosts`, and {}", crate::builtin::unknown(name.as_str()))));
    }
    login::keys_fit_mode(rules)?;
    if rules.mode.is_login() {
        return login::provider(rules);
    }
    if rules.mode.is_unread() {
        return unopened(rules);
    }
    need(!rules.allow.is_empty(), "allow", "it allows nothing: add `allow`, as in [\"GET /**\"]")?;
    credential(rules)?;
    path_tokens(rules)?;
    for (key, set) in filter_keys(rules) {
        need(!set || dialect.is_some(), key, &format!("`{key}` needs the `dialect` of a model provider"))?;
    }
    let plain = rules.search_domains.iter().all(|domain| !domain.below && domain.port.is_none());
    need(plain, "search_domains", "`search_domains` takes plain names; each covers the names below it")?;
    let can_pin = rules.search_domains.is_empty() || dialect.is_some_and(Dialect::can_pin_search);
    need(can_pin, "search_domains", "this dialect's search cannot be held to domains")
}

/// The keys that only the filter of a model provider can apply, and whether each is set.
fn filter_keys(rules: &ProviderRules) -> [(&'static str, bool); 6] {
    [
        ("opaque", !rules.opaque.is_empty()),
        ("server_tools", rules.server_tools != ServerTools::Strip),
        ("keep_tools", !rules.keep_tools.is_empty()),
        ("drop_tools", !rules.drop_tools.is_empty()),
        ("search_domains", !rules.search_domains.is_empty()),
        ("models", rules.models.is_some()),
    ]
}

pub(super) fn sections(file: &File, has_prices: bool) -> Result<(), (Vec<&str>, &'static str)> {
    let need = |holds: bool, keys: &[&'static str], message| if holds { Ok(()) } else { Err((keys.to_vec(), message)) };
    if let Some(listen) = &file.listen {
        let key = ["listen", "admin"];
        let paired = listen.admin_cert.is_some() == listen.admin_key.is_some();
        need(paired, &key, "`admin_cert` and `admin_key` go together")?;
        let safe = listen.admin.is_none_or(|admin| admin.ip().is_loopback()) || listen.admin_cert.is_some();
        need(safe, &key, "beyond loopback, `admin` needs `admin_cert` and `admin_key`")?;
    }
    if let Some(console) = file.listen.as_ref().and_then(|listen| listen.console) {
        need(
            console.ip().is_loopback() && console.port() != 0,
            &["listen", "console"],
            "the console is on a loopback address and a port",
        )?;
    }
    if let Some(export) = &file.export {
        let safe = export.otlp_token.is_none() || export.otlp.as_ref().is_some_and(|url| url.is_confidential());
        need(safe, &["export", "otlp_token"], "`otlp_token` needs an `otlp` URL with https://, or on loopback")?;
    }
    if let Some(capture) = &file.capture {
        capture.check().map_err(|(key, message)| (vec!["capture", key], message))?;
    }
    if let Some(store) = &file.store {
        store.check().map_err(|(key, message)| (vec!["store", key], message))?;
    }
    if let Some(router) = &file.router {
        let valid = router.interfaces.iter().all(|name| name.as_str().len() <= 15 && name.as_str() != "lo");
        need(valid && !router.interfaces.is_empty(), &["router", "interfaces"], "name the guests' interfaces")?;
    }
    if let Some(upstream) = &file.upstream {
        let idle = upstream.proxy.is_none() && (upstream.proxy_login.is_some() || !upstream.no_proxy.is_empty());
        need(!idle, &["upstream"], "`proxy_login` and `no_proxy` need `proxy`")?;
        let plain = upstream.proxy.as_ref().is_none_or(|proxy| !proxy.tls);
        need(plain, &["upstream", "proxy"], "the proxy is reached over http://; TLS runs inside its tunnel")?;
    }
    if let Some(limits) = &file.limits {
        let room = limits.body.0 <= limits.bodies_total.0.min(limits.bodies_per_session.0) / 2;
        need(room, &["limits"], "`bodies_total` and `bodies_per_session` must be at least twice `body`")?;
        need(limits.body.0 < 1 << 31, &["limits", "body"], "`body` is below 2 GiB")?;
        need((8 << 10..=1 << 20).contains(&limits.headers.0), &["limits", "headers"], "this is 8KiB to 1MiB")?;
        need((1..=512).contains(&limits.json_depth), &["limits", "json_depth"], "this is 1 to 512")?;
        let are_zero = [
            ("connections_per_session", limits.connections_per_session == 0),
            ("requests_per_session", limits.requests_per_session == 0),
            ("handshake", limits.handshake.0.is_zero()),
            ("connect", limits.connect.0.is_zero()),
            ("first_byte", limits.first_byte.0.is_zero()),
        ];
        for (key, is_zero) in are_zero {
            need(!is_zero, &["limits", key], "zero would let nothing through; it does not mean \"no limit\"")?;
        }
    }
    if let Some(dns) = &file.dns {
        let first = dns.range.network();
        let usable = (8..=24).contains(&dns.range.prefix_len()) && !matches!(first.octets()[0], 0 | 127 | 224..);
        need(usable, &["dns", "range"], "this is a unicast network from /8 to /24, not loopback")?;
        need(dns.range6.prefix_len() <= 96, &["dns", "range6"], "this is a /96 or larger")?;
    }
    if let Some(secrets) = &file.secrets {
        let vault = &secrets.vault;
        let local =
            |secret: &Option<SecretRef>| !matches!(secret, Some(SecretRef { source: Source::Vault { .. }, .. }));
        let key = ["secrets", "vault"];
        need(local(&vault.token) && local(&vault.secret_id), &key, "Vault's own login cannot be kept in Vault")?;
        need(vault.role_id.is_some() == vault.secret_id.is_some(), &key, "`role_id` and `secret_id` go together")?;
    }
    let of_profiles = file.profiles.values().flat_map(|profile| [profile.budget, profile.shared_budget]);
    let key = [if file.budget.is_some() { "budget" } else { "profiles" }];
    for budget in of_profiles.chain([file.budget]).flatten() {
        budget.check_money(has_prices).map_err(|message| (key.to_vec(), message))?;
    }
    let amounts = file.prices.values().flat_map(|price| {
        let Price { input, output, cache_read, cache_write, cache_write_1h, surcharges } = price;
        let factors = surcharges.values().copied().map(Some);
        [Some(*input), Some(*output), *cache_read, *cache_write, *cache_write_1h].into_iter().chain(factors)
    });
    need(amounts.flatten().all(is_amount), &["prices"], "a price is a number of zero or more")
}

fn protocol(rules: &ProviderRules) -> Result<(), Fault> {
    let is = |test: fn(Protocol) -> bool| rules.protocol().is_some_and(test);
    let git = (is(Protocol::has_repositories), "git or github");
    let github = (is(|protocol| protocol == Protocol::Github), "github");
    let registry = (is(Protocol::has_ages), "npm, pypi or crates");
    let mcp = (is(|protocol| protocol == Protocol::Mcp), "mcp");
    let settings = [
        ("read", rules.read.is_some(), git),
        ("write", !rules.write.is_empty(), git),
        ("push", !rules.push.is_empty(), git),
        ("delete_refs", rules.delete_refs, git),
        ("download_hosts", !rules.download_hosts.is_empty(), git),
        ("mutations", !rules.mutations.is_empty(), github),
        ("pull_requests", !rules.pull_requests.is_empty(), github),
        ("packages", rules.packages.is_some(), registry),
        ("deny_packages", !rules.deny_packages.is_empty(), registry),
        ("min_age", rules.min_age.is_some(), registry),
        ("index_path", !rules.index_path.is_empty(), registry),
        ("tools", !rules.tools.is_empty(), mcp),
        ("methods", rules.methods.is_some(), mcp),
        ("arguments", !rules.arguments.is_empty(), mcp),
    ];
    for (key, set, (fits, dialect)) in settings {
        need(!set || fits, key, &format!("`{key}` needs the dialect {dialect}"))?;
    }
    need(rules.push.is_empty() || !rules.write.is_empty(), "push", "`push` needs `write`, to name the repositories")?;
    let whole = rules.push.iter().all(|pattern| pattern.starts_with("refs"));
    need(whole, "push", "write a ref whole, as in \"refs/heads/agent/**\"")?;
    let exact = rules.min_age.is_none() || rules.hosts.first().is_none_or(|index| !index.below);
    need(exact, "hosts", "with `min_age`, the first host is the index, and has no `*`")?;
    let is_path = rules.index_path.is_empty() || crate::path::Path::parse(&rules.index_path).is_ok();
    need(is_path, "index_path", "`index_path` is a path, as in \"/repository/npm\"")?;
    need(!mcp.0 || !rules.tools.is_empty(), "dialect", "name the allowed `tools`; [\"*\"] is all of them")?;
    match rules.arguments.keys().find(|tool| !tool.contains('*') && !crate::glob::any_matches(&rules.tools, tool)) {
        Some(tool) => Err(("arguments", format!("`arguments` names the tool `{tool}`, which is not among `tools`"))),
        None => Ok(()),
    }
}

fn unopened(rules: &ProviderRules) -> Result<(), Fault> {
    let settings = [
        ("secret", rules.has_credential() || !rules.inject.is_empty() || !rules.env.is_empty()),
        ("ask", !rules.ask.is_empty()),
        ("allow", !rules.allow.is_empty()),
        ("deny", !rules.deny.is_empty()),
        ("dialect", rules.dialect.is_some()),
        ("base_url", rules.base_url.is_some()),
        ("rate_limit", rules.rate_limit.is_some()),
        ("models", rules.models.is_some()),
        ("drop_tools", !rules.drop_tools.is_empty()),
        ("search_domains", !rules.search_domains.is_empty()),
        ("server_tools", rules.server_tools != ServerTools::Strip),
    ];
    for (key, set) in settings {
        need(!set, key, &format!("this mode reads no request, so `{key}` could not be applied"))?;
    }
    let has_ports = rules.mode != Mode::Tcp || rules.hosts.iter().all(|host| host.port.is_some());
    need(has_ports, "hosts", "in mode \"tcp\" each host has a port, as in \"db.internal:5432\"")
}

fn credential(rules: &ProviderRules) -> Result<(), Fault> {
    need(rules.secret.is_none() || rules.oauth.is_none(), "secret", "it has both `secret` and `oauth`")?;
    let has_token = rules.secret.is_some() || rules.oauth.is_some();
    let takes_token = rules.inject.iter().any(|place| *place != Place::SigV4);
    need(!has_token || takes_token, "secret", "say where the secret goes, as in `inject = [\"bearer\"]`")?;
    need(
        has_token || !takes_token || rules.like.is_some() || rules.secret_variables.is_some(),
        "inject",
        "`inject` needs a `secret` or `oauth`",
    )?;
    need(rules.aws.is_none() || rules.signs(), "aws", "`aws` needs `inject = [\"sigv4\"]`")?;
    let paired = rules.aws.as_ref().is_none_or(|keys| keys.access_key_id.is_some() == keys.secret_access_key.is_some());
    need(paired, "aws", "`access_key_id` and `secret_access_key` go together")?;
    need(has_token || !rules.always_inject, "always_inject", "`always_inject` needs a `secret` or `oauth`")?;
    let login = rules.oauth.as_ref().is_some_and(|oauth| oauth.login_format.is_some());
    let usable = !has_token || !rules.env.is_empty() || rules.always_inject || login;
    need(usable, "secret", "the workload could not use this secret: name a variable in `env`, or set `always_inject`")?;
    let safe = !rules.has_credential() || rules.base_url.as_ref().is_none_or(|url| url.tls);
    need(safe, "base_url", "a secret is sent over TLS only, so `base_url` starts with https://")?;
    let bare = rules.base_url.as_ref().is_none_or(|url| url.uri.query().is_none());
    need(bare, "base_url", "`base_url` has no query")?;
    variables(rules)?;
    rules.oauth.as_ref().map_or(Ok(()), oauth)
}

/// The checks for what a provider puts into the workload's environment.
fn variables(rules: &ProviderRules) -> Result<(), Fault> {
    let named = rules.set_env.keys().all(|name| crate::values::is_variable_name(name.as_str()));
    let one_line = rules.set_env.values().all(|value| !value.contains(char::is_control));
    need(named && one_line, "set_env", "`set_env` takes names of variables and values of one line")?;
    let plain = rules.placeholder_prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    need(plain, "placeholder_prefix", "a prefix has letters, digits, `-`, `_` and `.`")
}

/// The checks for `inject = ["path:…"]`.
fn path_tokens(rules: &ProviderRules) -> Result<(), Fault> {
    for place in rules.path_places() {
        for (key, list) in [("ask", &rules.ask), ("allow", &rules.allow), ("deny", &rules.deny)] {
            let is_plain = list.iter().all(|rule| !rule.as_str().contains("{}"));
            need(is_plain, key, "in a rule, write `*` for the token, as in \"GET /bot*/getMe\"")?;
        }
        let sample = place.to_string().replace("{}", "*");
        let message = format!("no `allow` rule covers a path that starts with {place}; add one like \"* {sample}/**\"");
        need(rules.allow.iter().any(|rule| place.is_reached_by(rule)), "inject", &message)?;
    }
    let can_add = rules.inject.iter().any(|place| !matches!(place, Place::Path(_) | Place::SigV4));
    let message = "`always_inject` cannot add a token to a path; name a variable in `env`";
    need(!rules.always_inject || can_add, "always_inject", message)
}

fn oauth(oauth: &OAuth) -> Result<(), Fault> {
    let need = |holds, message: &str| need(holds, "oauth", message);
    need(oauth.token_url.is_some(), "`oauth` needs `token_url`")?;
    let mut urls = [&oauth.token_url, &oauth.authorize_url, &oauth.device_url].into_iter().flatten();
    need(urls.all(|url| url.is_confidential()), "OAuth's URLs start with https://, except on a loopback address")?;
    need(oauth.login_file.is_some() == oauth.login_format.is_some(), "`login_file` and `login_format` go together")?;
    match oauth.grant {
        Grant::RefreshToken => {
            let can_log_in = oauth.authorize_url.is_some() || oauth.device_url.is_some();
            let starts = oauth.refresh_token.is_some() || oauth.login_file.is_some() || can_log_in;
            need(starts, "this grant needs `refresh_token`, or `authorize_url` or `device_url` for `keyweir login`")?;
            need(!can_log_in || oauth.client_id.is_some(), "`keyweir login` needs `client_id`")
        }
        Grant::ClientCredentials => need(
            oauth.client_id.is_some() && oauth.client_secret.is_some(),
            "this grant needs `client_id` and `client_secret`",
        ),
        Grant::JwtBearer => need(oauth.private_key.is_some(), "this grant needs `private_key`"),
        Grant::GithubApp => {
            need(oauth.private_key.is_some() && oauth.issuer.is_some(), "this grant needs `private_key` and `issuer`")
        }
    }
}

fn need(holds: bool, key: &'static str, message: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err((key, message.into())) }
}

fn is_amount(number: f64) -> bool {
    number.is_finite() && number >= 0.0
}
