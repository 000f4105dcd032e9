//! The explicit proxy: CONNECT and absolute URLs.

use std::{net::IpAddr, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, header::PROXY_AUTHORIZATION};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use keyweir_config::{
    host::{Authority, Host},
    refusal::{Reason, Refusal},
};
use tokio::sync::{OwnedSemaphorePermit, SetOnce};

use super::{Dialled, connection};
use crate::{
    audit::record,
    relay::{
        self,
        http::{ClientConnection, Reply, whole},
        refusal_reply,
    },
    session::{
        Gateway, Session,
        registry::Registry,
        repeats::{Repeated, Repeats},
    },
    stream::Stream,
};

/// How a client of the proxy is known.
#[derive(Clone)]
pub enum Identification {
    /// By the socket that it came through.
    BySocket(Arc<Session>),
    ByLogin {
        registry: Arc<Registry>,
        strangers: Arc<Repeats>,
    },
}

/// One connection. It belongs to the first session that uses it, and ends with that session.
struct ProxyConnection {
    gateway: Arc<Gateway>,
    identification: Identification,
    source: Option<IpAddr>,
    /// For the requests that name a whole URL.
    client: Arc<ClientConnection>,
    owner: SetOnce<(Arc<Session>, OwnedSemaphorePermit)>,
}

/// A refusal, and the id of its record.
struct RecordedRefusal {
    refusal: Box<Refusal>,
    id: String,
}

/// `waiting` is dropped once the connection has a session.
pub async fn serve(
    gateway: Arc<Gateway>,
    identification: Identification,
    stream: impl Stream,
    source: Option<IpAddr>,
    waiting: impl Send,
) {
    let proxied = Arc::new(ProxyConnection {
        gateway: gateway.clone(),
        identification,
        source,
        client: Arc::default(),
        owner: SetOnce::new(),
    });
    if let Identification::BySocket(session) = &proxied.identification
        && proxied.claim(session).is_err()
    {
        return;
    }
    let timeout = gateway.active().config.limits.handshake.0;
    let owned = async {
        if let Ok((session, _)) = tokio::time::timeout(timeout, proxied.owner.wait()).await {
            drop(waiting);
            session.ended.run_until_cancelled(session.until_grace_runs_out()).await;
        }
    };
    let refuse = |reason, detail| proxied.note_unreadable(reason, detail);
    tokio::select! {
        () = super::http::serve(&gateway, stream, false, |request| proxied.clone().answer(request), refuse) => {}
        () = owned => {}
    }
}

impl ProxyConnection {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let session = match self.identify(request.headers()).await {
            Ok(session) => session,
            Err(RecordedRefusal { refusal, id }) => return whole(refusal_reply(&refusal, &id, None)),
        };
        if request.method() != Method::CONNECT {
            return relay::http::answer(session, self.client.clone(), request).await;
        }
        let authority = request.uri().authority().and_then(|authority| authority.as_str().parse().ok());
        let Some(Authority { host, port: Some(port) }) = authority else {
            let (id, reason) = (self.gateway.audit.new_id(), Reason::BadHost);
            if !session.absorb_refusal(reason.as_str()) {
                let (reason, id) = (Some(reason.as_str()), Some(&*id));
                session.note(&record::Connection {
                    decision: record::Decision::Deny,
                    reason,
                    id,
                    ..Default::default()
                });
            }
            return whole(refusal_reply(&reason.refuse("CONNECT takes a host and a port"), &id, None));
        };
        // The tunnel opens for any host, so that a refusal comes inside it, where clients show it.
        let address = if let Host::Address(address) = host { Some(address) } else { None };
        session.clone().spawn(async move {
            let tunnel = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
            connection::serve(session, tunnel, Dialled { host, address, port }, true).await;
            // This holds the session's slot for this connection.
            Some(self)
        });
        whole(Response::new(Bytes::new()))
    }

    /// Records a request that the HTTP library rejected. Its login is unread, so its session may not be known.
    fn note_unreadable(&self, reason: &'static str, detail: &str) {
        match (self.owner.get(), &self.identification) {
            // A client may open a connection and never use it.
            _ if reason == "handshake_failed" => {}
            (Some((session, _)), _) | (None, Identification::BySocket(session)) => {
                if !session.absorb_refusal(reason) {
                    let (reason, detail) = (Some(reason), Some(detail));
                    session.note(&record::Connection {
                        decision: record::Decision::Deny,
                        reason,
                        detail,
                        ..Default::default()
                    });
                }
            }
            (None, Identification::ByLogin { strangers, .. }) => {
                strangers.note(Repeated::Connection { reason, to: (None, None), source: self.source });
            }
        }
    }

    async fn identify(&self, headers: &HeaderMap) -> Result<Arc<Session>, RecordedRefusal> {
        let (registry, strangers) = match &self.identification {
            Identification::BySocket(session) => return Ok(session.clone()),
            Identification::ByLogin { registry, strangers } => (registry, strangers),
        };
        let session = match login(headers) {
            Some((name, password)) => registry.find_by_login(&name, &password).await,
            None => Ok(None),
        };
        let may_use = |session: &Arc<Session>| self.owner.get().is_none_or(|(owner, _)| Arc::ptr_eq(owner, session));
        let refusal = match session {
            Ok(Some(session)) if may_use(&session) => return self.claim(&session).map(|()| session),
            Ok(_) => {
                Reason::UnknownSession.refuse("the proxy's login is missing, wrong, or of a session that has ended")
            }
            Err(_) => {
                Reason::StoreUnavailable.refuse("this login is not known here, and the database is not available")
            }
        };
        let event = Repeated::Connection { reason: refusal.reason.as_str(), to: (None, None), source: self.source };
        Err(RecordedRefusal { refusal: refusal.into(), id: strangers.note_with_id(event) })
    }

    fn claim(&self, session: &Arc<Session>) -> Result<(), RecordedRefusal> {
        if self.owner.get().is_none() {
            let slot = session.connections.clone().try_acquire_owned().map_err(|_| {
                let event = Repeated::Connection { reason: "too_many_connections", to: (None, None), source: None };
                let why = "the session has too many connections (`[limits] connections_per_session`)";
                RecordedRefusal {
                    refusal: Reason::RateLimited.refuse(why).into(),
                    id: session.repeats.note_with_id(event),
                }
            })?;
            let _ = self.owner.set((session.clone(), slot));
        }
        Ok(())
    }
}

pub fn login(headers: &HeaderMap) -> Option<(String, String)> {
    let (scheme, encoded) = headers.get(PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let login = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (name, password) = login.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some((name.into(), password.into()))
}
