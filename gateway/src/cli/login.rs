//! `keyweir login`.

use std::{
    collections::HashMap,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use axum::{Router, extract::Query, routing::get};
use clap::Args;
use http::StatusCode;
use keyweir_broker::oauth::Login;
use keyweir_config::{Config, LoadRequest, values::Name};
use tokio::sync::mpsc;

use super::{
    output::{plain, tell},
    project,
};
use crate::{
    admin::listeners::{accept, bind, serve_routes},
    session::ActiveConfig,
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(10 * 60);

#[derive(Args)]
pub struct Options {
    provider: Name,
    /// The configuration file that defines the provider [default: the project's keyweir.toml, once it is trusted]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use a device code, also where the provider offers a login in the browser
    #[arg(long)]
    device: bool,
}

pub async fn log_in(Options { provider: name, config, device }: Options, state: &Path) -> anyhow::Result<u8> {
    let request = LoadRequest { file: config, providers: vec![name.to_string()], ..LoadRequest::default() };
    let config = match request.file {
        Some(_) => Config::load(&request)?,
        None => project::load(request, state).context("pass `-c` with the file that defines the provider")?,
    };
    let (active, store) = ActiveConfig::open_to_write(config, state).await?;
    let rules = active.config.providers.get(&name).and_then(|provider| provider.rules.oauth.as_ref());
    let login = active.broker.credential(&name).and_then(|credential| credential.login());
    let (rules, login) = rules.zip(login).with_context(|| format!("`{name}` has no `oauth` section"))?;
    match (&rules.authorize_url, &rules.device_url, &rules.login_file) {
        (Some(_), ..) if !device => in_browser(login, rules.redirect_port.unwrap_or(0)).await?,
        (_, Some(_), _) => {
            login
                .by_device_code(|page, code| tell(format_args!("open {} and enter {}", plain(page), plain(code))))
                .await?
        }
        (.., Some(file)) => bail!("`{name}` uses {}: log in with the agent's own CLI", file.display()),
        _ if device => bail!("`{name}` names no `device_url`"),
        _ => bail!("`{name}` names neither `authorize_url` nor `device_url`"),
    }
    store.close().await?;
    tell(format_args!("logged in to `{name}`"));
    Ok(0)
}

async fn in_browser(login: &Arc<Login>, port: u16) -> anyhow::Result<()> {
    let listener = bind((Ipv4Addr::LOCALHOST, port).into()).await?;
    let pending = login.begin_in_browser(&format!("http://{}/callback", listener.local_addr()?))?;
    tell(format_args!("open this page in a browser on this machine:\n{}", pending.url));
    let (state, (sender, mut answers)) = (pending.state.clone(), mpsc::channel(1));
    let callback = async move |Query(query): Query<HashMap<String, String>>| {
        if query.get("state") != Some(&state) {
            return (StatusCode::BAD_REQUEST, "This is not the login that keyweir is waiting for.\n");
        }
        let _ = sender.try_send(query);
        (StatusCode::OK, "You can close this page and go back to the terminal.\n")
    };
    let routes = Router::new().route("/callback", get(callback));
    tokio::spawn(accept(listener, move |stream, _, _| drop(tokio::spawn(serve_routes(stream, routes.clone())))));
    let answer = tokio::time::timeout(LOGIN_TIMEOUT, answers.recv())
        .await
        .ok()
        .flatten()
        .context("no browser came back in ten minutes")?;
    match answer.get("code") {
        Some(code) => Ok(pending.finish(code).await?),
        None => {
            bail!("the provider refused: {}", plain(answer.get("error").map_or("it gave no reason", String::as_str)))
        }
    }
}
