//! `keyweir state rekey`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use clap::Args;
use http::Method;
use keyweir_broker::StateKey;
use keyweir_config::source::SecretRef;

use super::{
    keys::{self, KeyOptions, Keys},
    offline,
};
use crate::{
    admin::{
        client::{self, has_gateway},
        state::{REKEY_ROUTE, RekeyAnswer},
    },
    cli::{
        output::{plain, print, tell},
        runtime,
    },
    maintenance::{
        rekey::{STOP_THE_FLEET, rekey},
        sole_use,
    },
    store::{Store, check_kind, has_left_for_fleet, key_file, postgres::rekey_fleet},
};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Where the new key is, as in env:NAME or file:PATH [default: a random key, in state.key]
    #[arg(long, value_name = "SOURCE")]
    new_key: Option<String>,
    /// Where the present key is, if `[secrets] state_key` already names the new one
    #[arg(long, value_name = "SOURCE")]
    old_key: Option<String>,
    #[command(flatten)]
    keys: KeyOptions,
}

/// Where the two keys are. `None` is the key file.
struct Sources {
    old: Option<SecretRef>,
    new: Option<SecretRef>,
}

pub fn run(options: &Options, state: &Path) -> anyhow::Result<()> {
    let mut keys = options.keys.load()?;
    let answer = if has_gateway(state) {
        ensure!(!has_left_for_fleet(state), STOP_THE_FLEET);
        ask_gateway(options, &keys, state)?
    } else {
        let Some(answer) = rekey_here(options, &mut keys, state)? else {
            return Ok(print("The new key is in force already, so nothing was changed.")?);
        };
        answer
    };
    answer.warnings.iter().for_each(|warning| tell(format_args!("warning: {}", plain(warning))));
    let place = answer.source.unwrap_or_else(|| key_file(state).display().to_string());
    print(format_args!("The state key is now the one in {place}. Keep a copy elsewhere."))?;
    print(format_args!("The audit log's public key is now {}. Earlier ones still verify the log.", answer.public_key))?;
    print(if keys.has_store() {
        "The fleet's database has it too. Do the same in each other gateway's state directory, and make a new dump."
    } else {
        "Earlier backups still open with the old key, and only this directory can restore them without it. Make a new backup."
    })?;
    if options.new_key.is_some() {
        print(format_args!("Before the next start, make `[secrets] state_key` give the key that is in {place}."))?;
    }
    Ok(())
}

fn ask_gateway(options: &Options, keys: &Keys, state: &Path) -> anyhow::Result<RekeyAnswer> {
    let leaves_key_file = keys.configured_source.is_some() && key_file(state).exists();
    ensure!(
        options.new_key.is_none() && options.old_key.is_none() && !leaves_key_file,
        "a running gateway takes its new key only from where it got the present one, so nothing was changed. Put the \
         new key there and pass no option, or stop the gateway first"
    );
    let socket = client::socket_path(state);
    let answer = runtime()?.block_on(client::call(&socket, Method::POST, REKEY_ROUTE, None));
    answer.context("the running gateway's rekey failed")
}

/// `None` if the new key is in force already, as when a rekey is run again after a crash.
fn rekey_here(options: &Options, keys: &mut Keys, state: &Path) -> anyhow::Result<Option<RekeyAnswer>> {
    let sources = sources(options, keys, state)?;
    let old = keys.fetch(sources.old).context("the old key")?;
    let new = keys.fetch(sources.new.clone()).context("the new key")?;
    let source = sources.new.map(|source| source.to_string());
    check_kind(state, keys.has_store())?;
    let mut warnings = rekey_database(keys, old.as_ref(), new.as_ref())?;
    if let Some(new) = new.as_ref().filter(|_| keys.has_store() && !offline::has_state(state)) {
        return Ok(Some(RekeyAnswer { public_key: new.public_id()?, source, warnings }));
    }

    let _owner = offline::write_as_owner(state)?;
    let lock = offline::lock_existing(state)?;
    let key = match offline::unlock(state, old) {
        Err(_) if new.is_some() && offline::unlock(state, new.clone()).is_ok() => return Ok(None),
        key => key?,
    };
    // Asked early too, so that a refusal leaves no empty chain in the log.
    drop(sole_use(&lock, state, &[])?);
    let rekeyed = offline::with_audit(state, &key, keys, async |audit| {
        rekey(&Store::new(state, key.clone(), lock), audit, new, &offline::actor()).await
    })?;
    warnings.extend(rekeyed.warnings);
    Ok(Some(RekeyAnswer { public_key: rekeyed.public_key, source, warnings }))
}

/// Moves a fleet's database to the new key, unless the rekey of another gateway has. Returns its warnings.
fn rekey_database(keys: &Keys, old: Option<&StateKey>, new: Option<&StateKey>) -> anyhow::Result<Vec<String>> {
    let Some(settings) = keys.fleet_settings()? else { return Ok(Vec::new()) };
    let (old, new) = old.zip(new).context("a fleet's key is never in state.key; pass `--old-key` or `--new-key`")?;
    Ok(runtime()?.block_on(rekey_fleet(&settings.connector, old, new))?)
}

/// The configuration stands for whichever key no option names.
fn sources(options: &Options, keys: &Keys, state: &Path) -> anyhow::Result<Sources> {
    let old = keys::source("--old-key", options.old_key.as_deref())?;
    let new = keys::source("--new-key", options.new_key.as_deref())?;
    Ok(match (old, new, keys.configured_source.clone()) {
        (Some(old), new, configured) => Sources { old: Some(old), new: new.or(configured) },
        (None, new, None) => Sources { old: None, new },
        (None, Some(new), configured) => Sources { old: configured, new: Some(new) },
        (None, None, configured) if key_file(state).exists() => Sources { old: None, new: configured },
        (None, None, Some(configured)) => bail!(
            "the state key is in {configured}, which keyweir does not write, so nothing was changed. Pass `--new-key \
             SOURCE`; or put the new key there, and pass `--old-key SOURCE`"
        ),
    })
}
