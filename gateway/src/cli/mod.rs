//! The command line.

mod agent;
mod airlock;
mod allow;
mod approvals;
mod attach;
mod audit;
mod budgets;
mod confine;
mod credentials;
mod docker;
mod doctor;
mod explain;
mod generate;
mod leaks;
mod learn;
mod listing;
mod log;
mod login;
mod node;
mod output;
mod plan;
mod ports;
mod project;
mod receipt;
mod replay;
mod rules;
mod run;
mod runs;
mod serve;
mod session;
mod state;
mod trust;
mod verify;

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use clap::{Args, Parser, Subcommand};
use keyweir_config::{Config, LoadRequest, values::Name};
use keyweir_firewall::{privileges, sandbox};
use tokio::runtime::Runtime;

use crate::{inspect::advice, kubernetes::node::plugin, session::approvals::Answer, terminal};

/// The exit code of `agent`, `run` and `docker` when keyweir itself fails, as in `docker run`.
const OWN_FAILURE: u8 = 125;

/// An egress gateway and credential broker for untrusted workloads.
#[derive(Parser)]
#[command(name = "keyweir", version)]
struct Cli {
    /// Where the audit log, sessions and tokens are kept [default: ~/.local/state/keyweir]
    #[arg(long, global = true, env = "KEYWEIR_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run Claude Code or Codex behind the gateway, confined to this project
    Agent(agent::Options),
    /// Run a command behind the gateway
    Run(run::Options),
    /// Run a container behind the gateway; the arguments after `--` are those of `docker run`
    Docker(run::Options),
    /// Serve many sessions
    Serve(serve::Options),
    /// Hold a network namespace whose only way out is a gateway
    Airlock(airlock::Options),
    /// Capture the labelled pods of a Kubernetes node; the Helm chart runs this
    Node(node::Options),
    /// Load the router's nftables rules and exit
    Firewall(ConfigFile),
    /// Manage the sessions of a running `serve`
    #[command(subcommand)]
    Session(session::Command),
    /// Show what each named budget of a running gateway has spent
    Budgets {
        #[arg(long)]
        json: bool,
    },
    /// Exit 0 if `serve` is ready
    Ready,
    /// Make `serve` read its configuration again
    Reload,
    /// Check a configuration file
    Check(rules::CheckOptions),
    /// Show what the gateway would do with a request
    Explain(explain::Options),
    /// List the built-in providers, or print one
    Providers { name: Option<String> },
    /// Read or verify the audit log
    Audit(audit::Options),
    /// Back up or restore the stored state, or replace its key
    #[command(subcommand)]
    State(state::Command),
    /// Print the least rules under which a recorded session would work
    Learn(learn::Options),
    /// Let a running session reach one more host
    Allow(allow::Options),
    /// Show what this project's keyweir.toml grants, and let runs in the project use it
    Trust(trust::Options),
    /// List recent runs, or show one
    Runs(runs::Options),
    /// List the requests that wait for approval, with their queries and bodies
    Approvals {
        /// Show this one, with its whole body
        id: Option<Name>,
        #[arg(long)]
        json: bool,
    },
    /// Let a waiting request through
    Approve {
        id: Name,
        /// Also let through all that its rule holds, until the session ends
        #[arg(long)]
        session: bool,
    },
    /// Refuse a waiting request
    Deny { id: Name },
    /// Print the web console's URL, with its token
    Console,
    /// Write a commented configuration file
    Init {
        #[arg(default_value = "keyweir.toml")]
        file: PathBuf,
    },
    /// Print the configuration's JSON Schema, for editors
    Schema,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages to a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    /// Show the health of each credential
    Credentials(credentials::Options),
    /// Get a provider's first OAuth token
    Login(login::Options),
    /// Check that this machine can do what `run` needs
    Doctor,
    #[command(name = sandbox::SUBCOMMAND, hide = true)]
    SandboxInit { descriptor: i32 },
}

#[derive(Args)]
struct ConfigFile {
    /// The configuration file
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
}

/// The options that choose a session's rules.
#[derive(Args)]
struct Rules {
    /// A configuration file [default: the project's keyweir.toml, once it is trusted]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A provider to use, or several with commas; NAME=HOST,HOST sets its hosts
    #[arg(short, long = "provider", value_name = "NAME")]
    providers: Vec<String>,
    /// A host to which any request may go, with no credential
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// Make a request for an unlisted host wait for your answer, instead of refusing it
    #[arg(long)]
    ask: bool,
    /// A profile of the configuration
    #[arg(long, value_name = "NAME")]
    profile: Option<Name>,
}

/// The state directory, which is looked for only by the commands that need it.
struct StateDirectory(Option<PathBuf>);

pub fn main() -> ExitCode {
    if plugin::is_invoked() {
        return plugin::main();
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            let runs = env::args_os()
                .take_while(|word| word != "--")
                .any(|word| ["agent", "run", "docker"].iter().any(|name| word == *name));
            return if runs && error.use_stderr() { OWN_FAILURE.into() } else { (error.exit_code() as u8).into() };
        }
    };
    let failure = match cli.command {
        Command::Agent(_) | Command::Run(_) | Command::Docker(_) => OWN_FAILURE,
        Command::Explain(_) => 2,
        _ => 1,
    };
    let result = dispatch(cli);
    terminal::printer::flush();
    match result {
        Ok(code) => code.into(),
        // As in `keyweir audit | head`.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
                && failure != OWN_FAILURE =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            output::tell(format_args!("{error:#}"));
            failure.into()
        }
    }
}

fn dispatch(Cli { state_dir, command }: Cli) -> anyhow::Result<u8> {
    if let Command::SandboxInit { descriptor } = command {
        return Ok(sandbox::enter(descriptor).map(|()| 0)?);
    }
    privileges::forbid_dumps().context("cannot guard this process's memory")?;
    let is_service = matches!(command, Command::Serve(_) | Command::Airlock(_) | Command::Node(_));
    log::start(is_service)?;
    let state = StateDirectory(state_dir.filter(|path| !path.as_os_str().is_empty()));
    let _sharing = match &command {
        Command::Agent(_) | Command::Run(_) | Command::Docker(_) => Some(terminal::Sharing::start()),
        _ => None,
    };
    match command {
        Command::Agent(options) => agent::run(options, &state.path()?),
        Command::Run(options) => run::run(options, &state.path()?),
        Command::Docker(options) => docker::run(options, &state.path()?),
        Command::Serve(options) => serve::serve(&options, &state.path()?),
        Command::Airlock(options) => airlock::hold(&options),
        Command::Node(options) => node::run(options),
        Command::Firewall(file) => serve::load_firewall(&file.request()),
        Command::Session(command) => runtime()?.block_on(session::run(command, &state.path()?)),
        Command::Budgets { json } => runtime()?.block_on(budgets::list(json, &state.path()?)),
        Command::Ready => runtime()?.block_on(session::simple_call(&state.path()?, http::Method::GET, "/readyz")),
        Command::Reload => runtime()?.block_on(session::simple_call(&state.path()?, http::Method::POST, "/v1/reload")),
        Command::Check(options) => rules::check(&options, &state),
        Command::Explain(options) => runtime()?.block_on(explain::explain(&options, state.path().ok().as_deref())),
        Command::Providers { name } => rules::providers(name.as_deref()),
        Command::Audit(options) => audit::run(&options, &state),
        Command::State(command) => state::run(command, &state.path()?),
        Command::Credentials(options) => runtime()?.block_on(credentials::show(options, &state.path()?)),
        Command::Login(options) => runtime()?.block_on(login::log_in(options, &state.path()?)),
        Command::Learn(options) => learn::learn(&options, &state.path()?),
        Command::Allow(options) => runtime()?.block_on(allow::allow(&options, &state.path()?)),
        Command::Trust(options) => trust::trust(&options, &state.path()?),
        Command::Runs(options) => runs::show(&options, &state.path()?),
        Command::Approvals { id: None, json } => runtime()?.block_on(approvals::list(&state.path()?, json)),
        Command::Approvals { id: Some(id), json } => runtime()?.block_on(approvals::show(&state.path()?, &id, json)),
        Command::Approve { id, session } => runtime()?.block_on(approvals::answer(
            &state.path()?,
            &id,
            if session { Answer::Session } else { Answer::Once },
        )),
        Command::Deny { id } => runtime()?.block_on(approvals::answer(&state.path()?, &id, Answer::Deny)),
        Command::Console => runtime()?.block_on(approvals::console(&state.path()?)),
        Command::Init { file } => generate::init(&file),
        Command::Schema => generate::schema(),
        Command::Completions { shell } => generate::completions(shell),
        Command::Manual { directory } => generate::manual(&directory),
        Command::Doctor => doctor::examine(state.path()),
        Command::SandboxInit { .. } => Ok(0),
    }
}

fn runtime() -> anyhow::Result<Runtime> {
    terminal::printer::start().context("cannot start a thread")?;
    Runtime::new().context("cannot start the runtime")
}

impl ConfigFile {
    fn request(&self) -> LoadRequest {
        LoadRequest { file: Some(self.config.clone()), ..LoadRequest::default() }
    }
}

impl Rules {
    fn request(&self) -> LoadRequest {
        let (file, providers, allow) = (self.config.clone(), self.providers.clone(), self.allow.clone());
        LoadRequest { file, providers, allow, takes_flags: true, ask: self.ask, ..LoadRequest::default() }
    }

    /// Without `-c`, it takes the project's file, if the state directory has that as trusted.
    fn load(&self, state: Option<&Path>) -> anyhow::Result<Config> {
        self.load_request(self.request(), state)
    }

    /// The same, for a caller that has added to [`Self::request`].
    fn load_request(&self, request: LoadRequest, state: Option<&Path>) -> anyhow::Result<Config> {
        let config = match state {
            Some(state) if request.file.is_none() => project::load(request, state)?,
            _ => Config::load(&request)?,
        };
        config.warnings.iter().for_each(|warning| output::tell(format_args!("warning: {warning}")));
        if let Ok(profile) = config.profile(self.profile.as_ref()) {
            advice::unreachable_hosts(advice::Situation { config: &config, profile }).iter().for_each(output::tell);
        }
        Ok(config)
    }
}

impl StateDirectory {
    fn path(&self) -> anyhow::Result<PathBuf> {
        let path =
            self.0.clone().or_else(usual_state_directory).context("there is no home directory: pass `--state-dir`")?;
        Ok(std::path::absolute(path)?)
    }
}

fn usual_state_directory() -> Option<PathBuf> {
    let base = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("keyweir"))
}
