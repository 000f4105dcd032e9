//! What the channels of one workload's connection share: the request path, and one login to the origin.

use std::{collections::HashMap, fmt, sync::Arc};

use keyweir_broker::scrub::Scrubber;
use keyweir_config::{
    policy::{ApprovedPermit, Target},
    refusal::{Reason, Refusal},
};
use russh::{Error, server};
use tokio::sync::mpsc::UnboundedSender;

use super::{SshCall, forward::Listener, origin::Origin, workload::Event};
use crate::{
    inspect::{
        protocol::Notes,
        ssh::{self, Place, Request},
    },
    relay::path::{self, Call, Cleared, Context, Exchange, Report},
    session::{ActiveConfig, Session},
    text::label,
};

pub(super) struct Connection {
    pub session: Arc<Session>,
    pub target: Target,
    pub workload: server::Handle,
    /// The places at which the origin listens for the workload.
    pub listeners: parking_lot::Mutex<HashMap<Place, Listener>>,
    events: UnboundedSender<Event>,
    origin: tokio::sync::Mutex<Option<Arc<Origin>>>,
}

/// A request that has passed the request path, and the login that it goes out on.
pub(super) struct Started {
    pub id: String,
    pub call: SshCall,
    pub permit: ApprovedPermit,
    pub origin: Arc<Origin>,
    /// Finds the provider's key in the output. `None` if the key is an ssh-agent's.
    pub scrubber: Option<Arc<Scrubber>>,
}

/// A refusal that is on record, with the id of that record. It displays as what the workload is told.
pub(super) struct Refused {
    pub refusal: Refusal,
    pub id: String,
}

impl Connection {
    pub fn new(
        session: Arc<Session>,
        target: Target,
        workload: server::Handle,
        events: UnboundedSender<Event>,
    ) -> Self {
        Self { session, target, workload, events, listeners: Default::default(), origin: Default::default() }
    }

    pub fn call(&self, request: Request) -> SshCall {
        SshCall::new(self.target.clone(), request)
    }

    /// Takes a call through the request path. It returns the id of its record too.
    pub async fn admit(&self, call: &mut SshCall) -> Result<(Cleared, String), Refused> {
        let mut report = Report::new(&self.session, &call.line());
        let cleared = path::admit(&self.session, &self.session.gateway.active(), call, &mut report).await;
        let id = report.id.clone();
        match cleared {
            Ok(cleared) => Ok((cleared, id)),
            Err(refusal) => Err(Refused { refusal, id }),
        }
    }

    /// Admits a request, and logs in to the origin if no earlier one has.
    pub async fn start(&self, mut call: SshCall) -> Result<(Started, Exchange), Refused> {
        let (mut cleared, id) = self.admit(&mut call).await?;
        match self.log_in(&call, &cleared).await {
            Ok(origin) => Ok((self.started(id, call, cleared.permit, origin), cleared.exchange)),
            Err(refusal) => {
                cleared.exchange.cut(&refusal);
                Err(Refused { refusal, id })
            }
        }
    }

    pub fn started(&self, id: String, call: SshCall, permit: ApprovedPermit, origin: Arc<Origin>) -> Started {
        let (session, name) = (&self.session, &permit.provider().name);
        let key = session.credential(&session.gateway.active(), name).zip(session.placeholder(name));
        let scrubber = key.map(|(credential, placeholder)| session.scrubber(name, &credential, &placeholder));
        Started { id, call, permit, origin, scrubber }
    }

    /// Returns once a reload has taken away the rule or the login of a request that is under way.
    pub async fn until_withdrawn(&self, started: &Started) -> Refusal {
        let Started { call, origin, .. } = started;
        let is_allowed = |active: &Arc<ActiveConfig>| {
            let context = Context::of_session(&self.session, active);
            let Ok(permit) = path::decide_again(context, &call.line(), call) else { return false };
            let verdict = ssh::check(permit.provider(), &call.request, context.has_warn(), &mut Notes::default());
            // A push that started without the dialect is not being read.
            verdict.is_ok_and(|verdict| verdict.is_push == call.verdict.is_push)
                && origin.serves(&self.session, active, permit.provider())
        };
        self.session.gateway.until_withdrawn(is_allowed).await;
        Reason::CommandNotAllowed.refuse("a reload has taken away the rule or the login that this ran under")
    }

    /// Waits for the origin to grant a channel or a forward.
    pub async fn in_time<T>(&self, asking: impl Future<Output = Result<T, Error>>) -> Result<T, Refusal> {
        let active = self.session.gateway.active();
        active.upstream.dialler.in_time(&self.target.host, asking).await?.map_err(|error| {
            let why = match &error {
                Error::ChannelOpenFailure(failure) => failure.description().into(),
                _ => error.to_string(),
            };
            Reason::UpstreamConnect.refuse(format!("the server has refused it: {}", label(&why)))
        })
    }

    pub async fn log_out(&self) {
        if let Some(origin) = self.origin.lock().await.take() {
            origin.log_out().await;
        }
    }

    async fn log_in(&self, call: &SshCall, cleared: &Cleared) -> Result<Arc<Origin>, Refusal> {
        let mut current = self.origin.lock().await;
        let active = self.session.gateway.active();
        let provider = cleared.permit.provider();
        let is_usable =
            |origin: &&Arc<Origin>| !origin.handle.is_closed() && origin.serves(&self.session, &active, provider);
        if let Some(origin) = current.as_ref().filter(is_usable) {
            return Ok(origin.clone());
        }
        let checked =
            call.checked.as_ref().ok_or_else(|| Reason::AddressNotAllowed.refuse("it has no checked address"))?;
        let origin = Box::pin(Origin::log_in(&self.session, &active, checked, cleared, self.events.clone())).await?;
        Ok(current.insert(Arc::new(origin)).clone())
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A message may quote the workload's text, and the client writes this to a terminal.
        let message = self.refusal.for_workload().replace(char::is_control, " ");
        write!(f, "keyweir: {message} ({}, id {})", self.refusal.reason.as_str(), self.id)
    }
}
