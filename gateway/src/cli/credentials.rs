//! `keyweir credentials`.

use std::{env, path::Path};

use clap::Args;
use http::Method;
use keyweir_broker::Health;

use super::{
    Rules,
    output::{print, table},
    project::{self, TrustStore},
};
use crate::{
    admin::client::{call, has_gateway, socket_path},
    session::ActiveConfig,
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    rules: Rules,
    #[arg(long)]
    json: bool,
}

/// With no configuration named, it asks the running `serve`. If there is none, it takes the project's trusted file.
pub async fn show(options: Options, state: &Path) -> anyhow::Result<u8> {
    let is_narrowed = options.rules.profile.is_some() || !options.rules.providers.is_empty();
    let all: Vec<Health> = if is_narrowed {
        let active = ActiveConfig::open(options.rules.load(Some(state))?, state).await?;
        let profile = active.config.profile(options.rules.profile.as_ref()).map_err(anyhow::Error::msg)?;
        let mut all = Vec::new();
        for credential in profile.providers.iter().filter_map(|provider| active.broker.credential(&provider.name)) {
            all.push(credential.health().await);
        }
        all
    } else if options.rules.config.is_none() && (has_gateway(state) || !is_in_trusted_project(state)) {
        let asked = call(&socket_path(state), Method::GET, "/v1/credentials", None).await;
        asked.map_err(|error| error.context("name a configuration with `-c` or a provider with `-p`"))?
    } else {
        ActiveConfig::open(options.rules.load(Some(state))?, state).await?.broker.health().await
    };
    let unwell = all.iter().any(|health| health.status != "ok");
    if options.json {
        print(serde_json::json!(all))?;
    } else {
        let row = |Health { provider, source, status, detail }| [provider, source, status, detail];
        table(["PROVIDER", "SOURCE", "STATUS", "DETAIL"], all.into_iter().map(row))?;
    }
    Ok(unwell.into())
}

fn is_in_trusted_project(state: &Path) -> bool {
    env::current_dir().is_ok_and(|here| project::nearest_trusted_file(&here, &TrustStore::new(state)).is_some())
}
