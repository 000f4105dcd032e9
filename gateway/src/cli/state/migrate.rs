//! `keyweir state migrate`.

use std::path::Path;

use anyhow::{Context, ensure};
use clap::Args;
use keyweir_broker::StateKey;

use super::{
    keys::{self, KeyOptions, Keys},
    offline,
};
use crate::{
    admin::{access::oidc::Logins, client::has_gateway},
    cli::{
        output::{plain, print, tell},
        runtime,
    },
    maintenance::{
        migrate::{kept_backup, migrate, record_migration},
        rekey::rekey,
        sole_use,
    },
    store::{
        DirectoryLock, Store, has_left_for_fleet,
        postgres::{FleetSettings, Imported},
    },
};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Where this directory's key is, if that is neither the fleet's nor in state.key
    #[arg(long, value_name = "SOURCE")]
    old_key: Option<String>,
    #[command(flatten)]
    keys: KeyOptions,
}

pub fn run(options: &Options, state: &Path) -> anyhow::Result<()> {
    let mut keys = options.keys.load()?;
    let no_fleet = "pass `-c` with the configuration whose `[store]` names the fleet's database";
    let settings = keys.fleet_settings()?.context(no_fleet)?;
    let fleet_key = keys.configured()?.context(no_fleet)?;
    let old_key = keys.fetch(keys::source("--old-key", options.old_key.as_deref())?).context("the old key")?;
    ensure!(
        !has_gateway(state),
        "a gateway is running in {}, and would go on changing what is moved, so nothing was changed. Stop it first",
        state.display()
    );

    let _owner = offline::write_as_owner(state)?;
    let lock = offline::lock_existing(state)?;
    let own_key = offline::unlock(state, Some(fleet_key.clone())).or_else(|_| offline::unlock(state, old_key));
    let own_key = own_key.map_err(|_| {
        anyhow::anyhow!(
            "{} was made with another key than the fleet's, so nothing was changed. Pass `--old-key` with that key",
            state.display()
        )
    })?;
    drop(sole_use(&lock, state, &[])?);
    let imported = runtime()?.block_on(move_in(state, lock, settings, &own_key, &fleet_key))?;

    let counts = imported.as_ref().map(counts);
    let is_rekeyed = finish(state, &keys, &own_key, &fleet_key, counts.as_deref());
    let is_rekeyed =
        is_rekeyed.context("the fleet has the state, but this directory is not ready for it; run this again")?;
    for warning in imported.iter().flat_map(|imported| &imported.warnings) {
        tell(format_args!("warning: {}", plain(warning)));
    }
    match counts {
        Some(counts) => {
            print(format_args!("Moved into the fleet's database: {counts}."))?;
            print(format_args!("A backup of what state.db had is in {}.", kept_backup(state).display()))?;
        }
        None => print("The fleet has this directory's state already, so nothing was moved.")?,
    }
    if is_rekeyed {
        print("This directory now has the fleet's state key. Its audit log still verifies.")?;
    }
    Ok(())
}

async fn move_in(
    state: &Path,
    lock: DirectoryLock,
    settings: FleetSettings,
    own_key: &StateKey,
    fleet_key: &StateKey,
) -> anyhow::Result<Option<Imported>> {
    let had_left = has_left_for_fleet(state);
    let store = Store::join_fleet(state, fleet_key.clone(), lock, settings).await?;
    let fleet = store.fleet().context("the store is not a fleet's")?;
    let moved = async {
        let sole_use = sole_use(store.directory_lock(), state, &[])?;
        let imported = if had_left { None } else { migrate(&sole_use, fleet, own_key, fleet_key).await? };
        Logins::move_files_into(fleet, state).await?;
        anyhow::Ok(imported)
    };
    let moved = moved.await;
    store.close().await?;
    moved
}

/// Records the move, and puts the directory's audit log under the fleet's key. True if it was under another.
fn finish(
    state: &Path,
    keys: &Keys,
    own_key: &StateKey,
    fleet_key: &StateKey,
    counts: Option<&str>,
) -> anyhow::Result<bool> {
    let needs_rekey = own_key.public_id()? != fleet_key.public_id()?;
    if counts.is_none() && !needs_rekey {
        return Ok(false);
    }
    let (lock, actor) = (DirectoryLock::share(state)?, offline::actor());
    offline::with_audit(state, own_key, keys, async |audit| {
        if let Some(counts) = counts {
            record_migration(audit, &actor, counts).await?;
        }
        if needs_rekey {
            let rekeyed =
                rekey(&Store::new(state, own_key.clone(), lock), audit, Some(fleet_key.clone()), &actor).await?;
            rekeyed.warnings.iter().for_each(|warning| tell(format_args!("warning: {}", plain(warning))));
        }
        Ok(needs_rekey)
    })
}

fn counts(Imported { sessions, ended_sessions, logins, accounts, .. }: &Imported) -> String {
    format!("sessions {sessions}, ended sessions {ended_sessions}, logins {logins}, accounts {accounts}")
}
