//! `keyweir state backup`.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use http::Method;
use keyweir_broker::files::write_durably;

use super::{keys::KeyOptions, offline};
use crate::{
    admin::{
        client::{self, has_gateway},
        state::{BACKUP_ROUTE, BackupAnswer},
    },
    cli::{
        output::{print, tell},
        runtime,
    },
    maintenance::{
        backup::{Backup, DUMP_INSTEAD, back_up},
        backup_file::MAGIC,
        refuse_in_fleet,
    },
    store::{Store, key_file, staging::if_present},
};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The file to write, or `-` for standard output
    file: PathBuf,
    /// Replace the file, if it is an earlier backup
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    keys: KeyOptions,
}

pub fn run(options: &Options, state: &Path) -> anyhow::Result<()> {
    refuse_in_fleet(state, DUMP_INSTEAD)?;
    let to_stdout = options.file.as_os_str() == "-";
    let file = std::path::absolute(&options.file)?;
    let unwritable = || format!("cannot write {}", options.file.display());
    if to_stdout {
        ensure!(!io::stdout().is_terminal(), "a backup is not text; name a file, or redirect standard output");
    } else {
        check_destination(&file, options.force).with_context(unwritable)?;
    }

    let backup = make(options, state)?;
    let key = if key_file(state).exists() { key_file(state).display().to_string() } else { "`state_key`".into() };
    let counts = format!("sessions {}, logins {}", backup.sessions, backup.logins);
    let caveat = format!(
        "It holds neither the audit log nor the state key. To restore it you need {key}: keep a copy elsewhere."
    );
    if to_stdout {
        let written = io::stdout().write_all(&backup.bytes).and_then(|()| io::stdout().flush());
        // As text, since a closed pipe counts as success for other commands.
        written.map_err(|error| anyhow::anyhow!("cannot write the backup: {error}"))?;
        tell(format_args!("backed up: {counts}. {caveat}"));
        return Ok(());
    }
    write_durably(&file, &backup.bytes, options.force).with_context(unwritable)?;
    Ok(print(format_args!("Wrote {}: {counts}.\n{caveat}", options.file.display()))?)
}

fn check_destination(file: &Path, force: bool) -> anyhow::Result<()> {
    let Some(found) = if_present(fs::symlink_metadata(file))? else {
        tempfile::tempfile_in(file.parent().unwrap_or(file))?;
        return Ok(());
    };
    ensure!(found.is_file(), "it exists, and is not a regular file");
    ensure!(force, "it exists; choose another name, or pass `--force` to replace it");
    let mut start = Vec::new();
    File::open(file)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    ensure!(MAGIC.as_bytes().starts_with(&start), "it is not a backup, and `--force` replaces nothing else");
    Ok(())
}

/// A running gateway has the key at hand. One of an older release has no such route, and is not needed.
fn make(options: &Options, state: &Path) -> anyhow::Result<Backup> {
    if !has_gateway(state) {
        return make_here(options, state);
    }
    ask_gateway(state).or_else(|refusal| {
        make_here(options, state).with_context(|| format!("the gateway made no backup ({refusal:#}), nor could this"))
    })
}

fn ask_gateway(state: &Path) -> anyhow::Result<Backup> {
    let answer: BackupAnswer =
        runtime()?.block_on(client::call(&client::socket_path(state), Method::POST, BACKUP_ROUTE, None))?;
    Ok(Backup { bytes: BASE64_STANDARD.decode(answer.file)?, sessions: answer.sessions, logins: answer.logins })
}

fn make_here(options: &Options, state: &Path) -> anyhow::Result<Backup> {
    let mut keys = options.keys.load()?;
    let configured = keys.configured()?;
    let _owner = offline::write_as_owner(state)?;
    let lock = offline::lock_existing(state)?;
    let key = offline::unlock(state, configured)?;
    offline::with_audit(state, &key, &keys, async |audit| {
        back_up(&Store::new(state, key.clone(), lock), audit, &offline::actor()).await
    })
}
