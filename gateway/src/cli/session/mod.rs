//! `keyweir session`, through the admin API.

mod create;

use std::path::Path;

use anyhow::Context;
use clap::Subcommand;
use http::Method;
use keyweir_config::{labels::Label, pod::NAMESPACE_LABEL, schema::SessionOptions, values::Name};
use serde_json::{Value, json};

use self::create::Create;
use super::output::{plain, print, table, tell};
use crate::{
    admin::{
        client::{call, socket_path},
        sessions::{Details, Summary},
    },
    session::kit::shell_exports,
};

const PROXY_LOGIN: &str = "proxy login";

#[derive(Subcommand)]
pub enum Command {
    /// Make a session
    Create(Box<Create>),
    /// List the sessions
    List {
        /// Only those of this profile
        #[arg(long, value_name = "NAME")]
        profile: Option<Name>,
        /// Only those with this label
        #[arg(long, value_name = "KEY=VALUE")]
        label: Vec<Label>,
        /// List the last 1,000 that have ended too, and what each has spent
        #[arg(long)]
        ended: bool,
        #[arg(long)]
        json: bool,
    },
    /// Show a session
    Show {
        name: Name,
        /// Show the session of this name that ended last
        #[arg(long)]
        ended: bool,
        #[arg(long)]
        json: bool,
    },
    /// Print a session's variables for a shell
    Env {
        name: Name,
        /// Leave out those that name files on this machine
        #[arg(long)]
        placeholders: bool,
    },
    /// Print a session's CA certificate
    Ca { name: Name },
    /// Print the lines with which ssh trusts a session's host key
    KnownHosts { name: Name },
    /// End a session and cut its connections
    Revoke { name: Name },
}

pub async fn run(command: Command, state: &Path) -> anyhow::Result<u8> {
    let socket = socket_path(state);
    let details = async |name: Name| call::<Details>(&socket, Method::GET, &format!("/v1/sessions/{name}"), None).await;
    match command {
        Command::Create(create) => {
            let json = create.json;
            let body = serde_json::to_value(create.body()?)?;
            let details: Details = call(&socket, Method::POST, "/v1/sessions", Some(body)).await?;
            if json { print(json!(details)) } else { show(&details) }?;
        }
        Command::List { profile, label, ended, json } => {
            let route = format!("/v1/sessions?{}", listing_query(profile.as_ref(), &label, ended));
            let all: Vec<Summary> = call(&socket, Method::GET, &route, None).await?;
            match (json, ended) {
                (true, _) => print(json!(all))?,
                (_, true) => table(["NAME", "PROFILE", "ENDED", "SPENT", "LABELS"], all.iter().map(account_row))?,
                _ => table(["NAME", "PROFILE", "WAY IN", "EXPIRES", "LABELS"], all.iter().map(row))?,
            }
        }
        Command::Show { name, ended, json } => {
            let route = format!("/v1/sessions/{name}?ended={ended}");
            let answer: Value = call(&socket, Method::GET, &route, None).await?;
            if json { print(answer) } else { show(&serde_json::from_value(answer)?) }?;
        }
        Command::Env { name, placeholders } => {
            let details = details(name).await?;
            print(shell_exports(if placeholders { &details.placeholders } else { &details.env }).trim_end())?;
        }
        Command::Ca { name } => print(details(name).await?.ca_pem.trim_end())?,
        Command::KnownHosts { name } => {
            let lines = details(name).await?.ssh_known_hosts;
            print(lines.context("the session's profile has no provider in mode \"ssh\"")?.trim_end())?
        }
        Command::Revoke { name } => {
            let stands = details(name.clone()).await.is_ok_and(|details| details.summary.standing);
            call::<()>(&socket, Method::DELETE, &format!("/v1/sessions/{name}"), None).await?;
            if stands {
                tell(format_args!(
                    "the next reload or start makes `{name}` anew, unless you remove `[sessions.{name}]`"
                ));
            }
        }
    }
    Ok(0)
}

/// For a route whose status says it all.
pub async fn simple_call(state: &Path, method: Method, route: &str) -> anyhow::Result<u8> {
    call::<Value>(&socket_path(state), method, route, None).await.map(|_| 0)
}

fn listing_query(profile: Option<&Name>, labels: &[Label], ended: bool) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("ended", &ended.to_string());
    query.extend_pairs(profile.map(|profile| ("profile", profile.as_str())));
    query.extend_pairs(labels.iter().map(|Label { key, value }| ("label", format!("{key}={value}"))));
    query.finish()
}

fn row(session: &Summary) -> [String; 5] {
    [session.name.clone(), profile(session), way_in(session), expiry(session), labels(session)]
}

fn account_row(session: &Summary) -> [String; 5] {
    let (ended, spent) = (ending(session).unwrap_or("-".into()), spending(session).unwrap_or("-".into()));
    [session.name.clone(), profile(session), ended, spent, labels(session)]
}

fn show(details: &Details) -> std::io::Result<()> {
    let session = &details.summary;
    let if_live = |text: String| session.ended.is_none().then_some(text);
    let narrow = &session.options.narrow;
    let lines = [
        ("name", Some(session.name.clone())),
        ("profile", Some(profile(session))),
        ("labels", Some(labels(session)).filter(|labels| !labels.is_empty())),
        ("narrow", (!narrow.is_empty()).then(|| json!(narrow).to_string())),
        ("budget", session.options.budget.map(|budget| json!(budget).to_string())),
        ("way in", Some(way_in(session))),
        ("expires", if_live(expiry(session))),
        ("ended", ending(session)),
        ("ca file", if_live(details.ca_file.display().to_string())),
        ("proxy", details.proxy_url.clone().or_else(|| if_live(without_proxy(session)?))),
        ("spent", spending(session)),
        ("variables", if_live(format!("keyweir session env {}", session.name))),
    ];
    lines
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
        .try_for_each(|(name, value)| print(format_args!("{name:10} {}", plain(&value))))
}

/// What to do with a session that has no way in of its own, on a gateway that has no proxy.
fn without_proxy(session: &Summary) -> Option<String> {
    let name = &session.name;
    let advice = format!("none, since the gateway has no `[listen] proxy`; use `keyweir run --attach {name}`");
    (way_in(session) == PROXY_LOGIN).then_some(advice)
}

fn labels(session: &Summary) -> String {
    let pairs: Vec<_> = session.options.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    pairs.join(" ")
}

fn ending(session: &Summary) -> Option<String> {
    Some(format!("{} ({})", session.ended.as_ref()?, session.outcome.as_ref()?))
}

fn spending(session: &Summary) -> Option<String> {
    let spent = session.spent.filter(|spent| spent.requests > 0)?;
    let plural = if spent.requests == 1 { "" } else { "s" };
    Some(format!("{} request{plural}, {} tokens, {:.4} in money", spent.requests, spent.tokens, spent.money))
}

fn profile(session: &Summary) -> String {
    session.options.profile.as_ref().map_or("(every provider)".into(), Name::to_string)
}

fn expiry(session: &Summary) -> String {
    session.expires.clone().unwrap_or("never".into())
}

fn way_in(session: &Summary) -> String {
    match &session.options {
        SessionOptions { airlock: Some(path), .. } => format!("airlock {}", path.display()),
        SessionOptions { socket: Some(path), .. } => format!("socket {}", path.display()),
        options @ SessionOptions { address: Some(_), .. } => {
            options.addresses().fold("router".into(), |text, address| format!("{text} {address}"))
        }
        options if options.labels.contains_key(NAMESPACE_LABEL) => "pod".into(),
        _ => PROXY_LOGIN.into(),
    }
}
