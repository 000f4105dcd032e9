//! The gateway's side of its links to retired processes, which still hold connections of its sessions.
//!
//! Each link takes turns: the gateway sends what has changed, and the retired process obeys and then reports.

use std::{
    collections::HashMap,
    io::ErrorKind,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use tokio::{
    io::AsyncReadExt,
    net::UnixStream,
    sync::{mpsc, oneshot},
    task::block_in_place,
    time::timeout,
};

use super::{
    retired_chains, retired_socket,
    wire::{self, ReportPart, SessionId, Update},
};
use crate::session::{
    Ending,
    approvals::{Answer, Mirror},
    registry::Registry,
    takeover::ConfigFiles,
};

const UPDATE_INTERVAL: Duration = Duration::from_millis(50);
/// How long anybody waits for a retired process. One that is stalled gets its updates when it runs again.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(500);

/// The links to all retired processes of the state directory.
pub struct Predecessors(Vec<mpsc::UnboundedSender<Waiter>>);

/// Dropped when the retired process has obeyed the next update.
type Waiter = oneshot::Sender<()>;

/// One connection to one retired process.
struct Link {
    registry: Arc<Registry>,
    stream: UnixStream,
    /// The sessions that it has and takes to be alive, each with the number of grants that it has been sent.
    sessions: HashMap<SessionId, usize>,
    /// The configuration that it has been sent.
    config: Weak<ConfigFiles>,
    approvals: Mirror,
}

impl Predecessors {
    /// Reads each retired process's first report. It sends no update until this process serves.
    ///
    /// `replaced` is the chain of the gateway that this process is taking over from. Its report cannot be done without.
    pub async fn connect(registry: &Arc<Registry>, replaced: Option<u64>) -> anyhow::Result<Self> {
        let state = registry.gateway.store.directory();
        let chains = block_in_place(|| retired_chains(state)).context("cannot list the state directory")?;
        let connect = async |chain: u64| {
            let link = if replaced == Some(chain) {
                let link = Link::open(registry, chain).await.context("cannot read the running gateway's sessions")?;
                link.inspect(Link::warn_of_unknown_sessions)
            } else {
                timeout(ANSWER_TIMEOUT, Link::open(registry, chain)).await.ok().and_then(Result::ok).flatten()
            };
            let (waiters, queue) = mpsc::unbounded_channel();
            let (gateway, leading) = (registry.gateway.clone(), lead(registry.clone(), chain, link, queue));
            tokio::spawn(async move { gateway.takeover.run_while_serving(leading).await });
            anyhow::Ok(waiters)
        };
        let links = join_all(chains.into_iter().map(connect)).await;
        Ok(Self(links.into_iter().collect::<Result<_, _>>()?))
    }

    /// Returns once each retired process obeys all that has changed so far.
    pub async fn update(&self) {
        let obeyed = self.0.iter().map(|link| {
            let (waiter, obeyed) = oneshot::channel();
            // If that process has ended, the waiter is dropped here.
            let _ = link.send(waiter);
            obeyed
        });
        if timeout(ANSWER_TIMEOUT, join_all(obeyed)).await.is_err() {
            tracing::warn!("a retired process does not answer; it learns of the change when it does");
        }
    }
}

/// Keeps one retired process up to date for as long as it lives.
async fn lead(registry: Arc<Registry>, chain: u64, mut link: Option<Link>, mut queue: mpsc::UnboundedReceiver<Waiter>) {
    let mut last_fault = String::new();
    loop {
        if let Some(link) = link.take() {
            let Err(error) = link.keep_updating(&mut queue).await;
            tracing::debug!("the link to a retired process ended: {error:#}");
        }
        match Link::open(&registry, chain).await {
            Ok(None) => return,
            Ok(opened) => link = opened,
            Err(error) => {
                let fault = format!("{error:#}");
                if fault != last_fault {
                    tracing::warn!("cannot reach the retired process of audit chain {chain}: {fault}");
                    last_fault = fault;
                }
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}

impl Link {
    /// `None` if the process has ended.
    async fn open(registry: &Arc<Registry>, chain: u64) -> anyhow::Result<Option<Self>> {
        let path = retired_socket(registry.gateway.store.directory(), chain);
        let mut stream = match UnixStream::connect(&path).await {
            Ok(stream) => stream,
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                // A killed process leaves its socket, and no other gets the same chain.
                let _ = tokio::fs::remove_file(path).await;
                return Ok(None);
            }
            Err(error) => return Err(error.into()),
        };
        wire::greet::<()>(&mut stream).await?;
        let approvals = Mirror::new(registry.gateway.clone());
        let mut link =
            Self { registry: registry.clone(), stream, sessions: HashMap::new(), config: Weak::new(), approvals };
        link.read_report().await?;
        Ok(Some(link))
    }

    /// A successor whose `[store] url` leads to another database would otherwise end every session without a word.
    fn warn_of_unknown_sessions(&self) {
        let is_unknown = |id: &&SessionId| self.registry.find_with_account(&id.name, &id.account).is_none();
        let unknown = Vec::from_iter(self.sessions.keys().filter(is_unknown).map(|id| &id.name));
        if let Some(first) = unknown.iter().min().filter(|_| self.registry.gateway.store.fleet().is_some()) {
            tracing::warn!(
                "the database lacks {} of the running gateway's sessions, such as `{first}`, and their connections \
                 are cut. If they should go on, take over again with the earlier `[store] url`",
                unknown.len()
            );
        }
    }

    async fn keep_updating(
        mut self,
        queue: &mut mpsc::UnboundedReceiver<Waiter>,
    ) -> anyhow::Result<std::convert::Infallible> {
        let mut waiters = Vec::new();
        loop {
            let update = self.changes();
            wire::send(&mut self.stream, &update).await?;
            self.read_report().await?;
            waiters.clear();
            tokio::select! {
                1.. = queue.recv_many(&mut waiters, usize::MAX) => {}
                () = tokio::time::sleep(UPDATE_INTERVAL) => {}
            }
        }
    }

    async fn read_report(&mut self) -> anyhow::Result<()> {
        loop {
            match wire::receive(&mut self.stream).await? {
                ReportPart::Session(id, memory) => {
                    if let Some(session) = self.registry.find_with_account(&id.name, &id.account) {
                        session.remember(memory);
                    }
                    self.sessions.entry(id).or_default();
                }
                ReportPart::Request { request, body_length } => {
                    let mut body = Vec::new();
                    let length = (&mut self.stream).take(body_length).read_to_end(&mut body).await?;
                    ensure!(length as u64 == body_length, "a request's body is cut short");
                    self.approvals.add(*request, body.into());
                }
                ReportPart::Waiting(ids) => {
                    self.approvals.keep_only(&ids);
                    return Ok(());
                }
            }
        }
    }

    /// What the retired process has not been told yet.
    fn changes(&mut self) -> Update {
        let (registry, files) = (&self.registry, self.registry.gateway.takeover.config_files.load_full());
        let is_known = self.config.ptr_eq(&Arc::downgrade(&files));
        self.config = Arc::downgrade(&files);

        let mut answers = Vec::new();
        for (waiting, given) in self.approvals.take_answers() {
            // The session's next request comes to this process, and may be quicker than the report.
            let is_its_session = |id: &&SessionId| id.name == waiting.session && given.answer == Answer::Session;
            let id = self.sessions.keys().find(is_its_session);
            if let Some(session) = id.and_then(|id| registry.find_with_account(&id.name, &id.account)) {
                session.grant(waiting.scope);
            }
            answers.push(given);
        }

        let (mut ended, mut grants) = (Vec::new(), Vec::new());
        self.sessions.retain(|id, grants_sent| {
            let session = registry.find_with_account(&id.name, &id.account);
            // A session that is only cut off because this process stops stays stored, and so stays alive.
            let is_alive = |ending| matches!(ending, None | Some(Ending::GatewayStopped));
            let Some(session) = session.filter(|session| is_alive(session.ending())) else {
                ended.push(id.clone());
                return false;
            };
            let count = session.grant_count();
            if std::mem::replace(grants_sent, count) != count {
                grants.push((id.clone(), session.grants()));
            }
            true
        });
        let config = (!is_known).then(|| ConfigFiles::clone(&files));
        Update { chain: registry.gateway.audit.chain_number(), config, ended, grants, answers }
    }
}
