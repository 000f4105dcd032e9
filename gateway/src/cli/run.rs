//! `keyweir run`.

use std::{env, ffi::OsString, net::Ipv4Addr, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use clap::Args;
use keyweir_broker::random_bytes;
use keyweir_config::{Config, policy::Profile, schema::SessionOptions, values::Name};
use keyweir_firewall::{
    privileges,
    sandbox::{Ending, Plan, Sandbox},
};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    Rules, attach,
    confine::{self, Extras, Preparation},
    output::{plain, tell},
    plan,
    ports::{self, Ports},
    receipt::{self, Recorder},
    runtime,
};
use crate::{
    admin::{Operator, Sessions, console, export::Exports, listeners::bind, metrics::Metrics, run_socket},
    audit::record::SessionOutcome,
    entry::captured,
    session::{self, Gateway, Identity, Session, needs::Needs},
};

/// Once the command has ended, its connections only have their records left to write.
const LAST_RECORDS: Duration = Duration::from_millis(500);
/// How the account of a run with a `--name` starts.
const NAMED_ACCOUNT: &str = "run:";
const FORWARDED: [Signal; 8] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGTSTP,
    Signal::SIGWINCH,
];

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub(super) rules: Rules,
    #[command(flatten)]
    pub(super) attach: attach::Options,
    /// The session's name in the audit log. Runs of one name share one budget
    #[arg(long)]
    name: Option<Name>,
    /// Let unlisted hosts and endpoints through with no credential, and unlisted statements and commands under the
    /// gateway's login, and record them as `warn`
    #[arg(long)]
    warn: bool,
    /// Print no summary at the end
    #[arg(short, long)]
    pub(super) quiet: bool,
    #[command(flatten)]
    pub(super) ports: ports::Options,
    #[command(flatten)]
    pub(super) receipt: receipt::Options,
    #[command(flatten)]
    pub(super) files: confine::Options,
    /// Serve the web console on loopback, and print its URL; `--console=PORT` picks the port
    #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true, default_missing_value = "0")]
    console: Option<u16>,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub(super) command: Vec<OsString>,
}

pub fn run(options: Options, state: &Path) -> anyhow::Result<u8> {
    if let Some(name) = options.attach.session.clone() {
        return attach::run(&name, options, state);
    }
    let config = options.rules.load(Some(state))?;
    run_under(config, options, Extras::default(), state)
}

/// Runs the command under a configuration that the caller has loaded from `options.rules`, and may have added to.
pub(super) fn run_under(mut config: Config, options: Options, extras: Extras, state: &Path) -> anyhow::Result<u8> {
    options.files.add_to(&mut config.run)?;
    let preparation = Preparation::start(&config.run, extras, &options.command, state)?;
    let program = options.command.first().map(OsString::as_os_str).unwrap_or_default();
    let mut recorder = Recorder::new(&options.receipt, &config, program, state)?;
    // Before the limit is raised, and before any signal has a handler: the command inherits both as they are.
    let sandbox = Sandbox::launch()?;
    privileges::raise_descriptor_limit()?;
    let runtime = runtime()?;
    let session = runtime.block_on(begin(&options, config, state))?;
    recorder.start(&session);
    let ports = Ports::new(&options.ports, &session);
    let mut notes = Vec::new();
    let mut confinement = None;
    let ran = (|| {
        let directory = plan::scratch_directory()?;
        let needs = runtime.block_on(needs_of(&session))?;
        let exec_paths = needs.paths.exec_paths.clone();
        let mut plan = plan::plan(needs, &session.gateway.active().config.run, directory.path(), options.command)?;
        if let Some(preparation) = preparation {
            let confinement = confinement.insert(preparation.wait()?);
            confinement.protect(&exec_paths);
            confinement.apply(&mut plan)?;
        }
        let gateway = &session.gateway;
        let _inside = runtime.enter();
        let (capture, socket_source) = sandbox.capture()?;
        gateway.tasks.spawn(captured::serve(gateway.clone(), capture, session.clone()));
        ports.open(socket_source)?;
        run_to_end(sandbox, plan, &mut notes)
    })();
    let has_failed = matches!(ran, Ok(1..));
    let ended = runtime.block_on(end(&session, ran, recorder, options.quiet));
    let notes = [ports.notes(), notes].concat();
    if !options.quiet {
        notes.iter().for_each(|note| tell(plain(note)));
    }
    if let Some(confinement) = confinement {
        confinement.finish(has_failed, &notes, options.quiet);
    }
    // A lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    ended
}

/// Runs the command with this process's signals passed on, and returns its exit status. Call it inside the runtime.
pub(super) fn run_to_end(sandbox: Sandbox, plan: Plan, notes: &mut Vec<String>) -> anyhow::Result<u8> {
    forward_signals(&FORWARDED, sandbox.signaller())?;
    Ok(match sandbox.run(plan, notes)? {
        Ending::Status(status) => status,
        Ending::NotStarted(status, why) => {
            tell(why);
            status
        }
    })
}

/// The needs of a workload that this process starts in its own session.
pub(super) async fn needs_of(session: &Session) -> anyhow::Result<Needs> {
    Needs::of(session, &[], &env::vars_os().collect()).await
}

/// Opens a gateway with one session.
pub(super) async fn begin(options: &Options, mut config: Config, state: &Path) -> anyhow::Result<Arc<Session>> {
    let console = match options.console {
        Some(port) => Some(bind((Ipv4Addr::LOCALHOST, port).into()).await?),
        None => None,
    };
    // So that the dialler knows it for the gateway's own.
    config.listen.console =
        console.as_ref().map(|listener| listener.local_addr()).transpose()?.or(config.listen.console);
    let profile = config.profile(options.rules.profile.as_ref()).map_err(anyhow::Error::msg)?.clone();
    if options.warn && config.asks_about_hosts() {
        tell("warning: `--warn` lets unlisted hosts through, so `--ask` has no effect");
    }
    for provider in profile.providers.iter().filter(|provider| options.warn && provider.rules.mode.is_login()) {
        let name = &provider.name;
        tell(format_args!("warning: under `--warn`, what `{name}` does not list still runs under its real login"));
    }
    if !options.quiet {
        tell_of_providers_left_out(&config, &profile);
    }
    // The user has just named these providers, and means to use them.
    let needs_secrets = options.rules.config.is_none() && !config.request.providers.is_empty();
    let gateway = Gateway::open(config, state).await?;
    let begun = async {
        let active = gateway.active();
        for provider in &profile.providers {
            let Some(credential) = active.broker.credential(&provider.name) else { continue };
            match credential.preload().await {
                Err(error) if needs_secrets => {
                    anyhow::bail!("`{}` has no secret: {error}", provider.name)
                }
                Err(error) => tell(format_args!(
                    "`{}` has no secret for now, so its requests are refused: {error}",
                    provider.name
                )),
                Ok(_) => {}
            }
        }
        let name = match &options.name {
            Some(name) => name.clone(),
            None => format!("run-{}", hex::encode(random_bytes::<4>()?)).parse().map_err(anyhow::Error::msg)?,
        };
        let identity = Identity::new(
            name,
            SessionOptions { profile: options.rules.profile.clone(), warn: options.warn, ..SessionOptions::default() },
        )?;
        let account = options.name.as_ref().map_or(identity.account.clone(), |name| format!("{NAMED_ACCOUNT}{name}"));
        let metrics = Arc::new(Metrics::default());
        // A run that nobody can scrape does not count.
        let has_api = console.is_some() || profile.asks();
        if has_api {
            gateway.audit.subscribe(metrics.clone());
        }
        Exports::start(&gateway, metrics.clone(), false)?;
        let session = Session::create(&gateway, Identity { account, ..identity }).await?;
        let operator = Operator::new(gateway.clone(), metrics, Sessions::One(session.clone()));
        match run_socket::serve(&operator) {
            Err(error) if has_api => return Err(error),
            // As in a state directory whose path is too long for a socket. The run itself needs none.
            Err(error) => tracing::info!("`keyweir allow` cannot reach this run: {error:#}"),
            Ok(()) => {}
        }
        if let Some(listener) = console {
            tell(format_args!("the console is at {}", console::start(operator, listener)?));
        }
        Ok(session)
    };
    match begun.await {
        Ok(session) => {
            session.note_outcome(SessionOutcome::Started, None);
            Ok(session)
        }
        Err(error) => gateway.close().await.and(Err(error)),
    }
}

/// The project's file is not on the command line, so it is easy to miss that `-p` replaces its choice of providers.
fn tell_of_providers_left_out(config: &Config, profile: &Profile) {
    if config.project.is_none() || profile.name.is_some() {
        return;
    }
    let is_in_file = |name: &&str| config.is_written(&["providers", name]);
    let is_left_out = |name: &&str| profile.providers.iter().all(|provider| provider.name.as_str() != *name);
    let names = Vec::from_iter(config.providers.keys().map(Name::as_str).filter(is_in_file).filter(is_left_out));
    if !names.is_empty() {
        tell(format_args!("`-p` leaves out the project's other providers; to keep them, add -p {}", names.join(",")));
    }
}

/// Closes the gateway, and returns the exit status.
pub(super) async fn end(
    session: &Arc<Session>,
    ran: anyhow::Result<u8>,
    recorder: Recorder,
    quiet: bool,
) -> anyhow::Result<u8> {
    let gateway = &session.gateway;
    gateway.drain(LAST_RECORDS).await;
    session.end(session::Ending::GatewayStopped);
    gateway.drain(LAST_RECORDS).await;
    session.note_outcome(SessionOutcome::Ended, ran.as_ref().ok().copied());
    forget_unnamed_spending(session).await;
    let closed = gateway.close().await;
    recorder.finish(session, ran, closed, quiet)
}

/// No later run can use the account of a run with no name, so it need not stay in the database.
async fn forget_unnamed_spending(session: &Session) {
    let has_budget = session.profile(&session.gateway.active()).is_ok_and(|profile| profile.rules.budget.is_some());
    let account = &session.identity.account;
    if has_budget && !account.starts_with(NAMED_ACCOUNT) {
        // A row that stays behind does no harm.
        let _ = session.gateway.store.close_account(account).await;
    }
}

pub(super) fn forward_signals(
    signals: &[Signal],
    forward: impl Fn(Signal) + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let forward = Arc::new(forward);
    for &kind in signals {
        let mut arrivals = signal(SignalKind::from_raw(kind as i32)).context("cannot catch signals")?;
        let forward = forward.clone();
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                forward(kind);
            }
        });
    }
    Ok(())
}
