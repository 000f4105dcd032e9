//! Open connections to origins, kept for the next request.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use http::{
    Request, Response, Uri,
    header::{HOST, MAX_FORWARDS, PROXY_AUTHORIZATION},
};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use keyweir_config::policy::Target;
use parking_lot::Mutex;
use rustls::client::Resumption;
use tokio::task::AbortHandle;

use super::{Upload, dial::Forwarding, upload::Window};

/// Below the idle time of most servers and load balancers.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// An origin that answered early may never read the rest of the last request.
const MAX_BUSY_TIME: Duration = Duration::from_millis(500);
const MAX_IDLE_CONNECTIONS: usize = 256;
/// A wildcard lets a workload name any number of hosts, and each would hold a connection.
const MAX_TARGETS: usize = 256;
/// Servers allow at least 100, and a request past their limit would wait for another's stream to end.
pub(super) const MAX_STREAMS: usize = 64;
const MAX_TLS_SESSIONS: usize = 128;

/// The connections, and the TLS sessions to resume, of requests that may share them.
#[derive(Default)]
pub struct Pool {
    idle: Mutex<HashMap<Target, Vec<(Connection, Instant)>>>,
    resumption: OnceLock<Resumption>,
    /// Whether it serves only the inspected endpoints of a model API.
    pub(super) is_for_models: bool,
}

pub struct Connection {
    pub(super) sender: Sender,
    /// What was checked when it was opened. For HTTP/2, the count of clones is the count of streams.
    pub(super) addresses: Arc<[IpAddr]>,
    pub(super) forwarding: Option<Forwarding>,
    pub reused: bool,
}

pub(super) enum Sender {
    /// With the task that drives the connection.
    Http1(http1::SendRequest<Upload>, AbortHandle),
    Http2(http2::SendRequest<Upload>, Window),
}

/// Ends a connection's task if its request is given up before the reply begins.
///
/// hyper would first write what it has buffered. If the origin reads nothing, the upload would be held for ever.
struct AbortUnlessAnswered<'a>(Option<&'a AbortHandle>);

impl Drop for AbortUnlessAnswered<'_> {
    fn drop(&mut self) {
        if let Some(task) = self.0 {
            task.abort();
        }
    }
}

impl Pool {
    pub(super) fn for_models() -> Arc<Self> {
        Arc::new(Self { is_for_models: true, ..Self::default() })
    }

    /// A connection crosses to another provider only if that one's rules would dial the same addresses.
    pub(super) fn take(&self, target: &Target, permits: impl Fn(IpAddr) -> bool) -> Option<Connection> {
        let mut pool = self.idle.lock();
        let idle = pool.get_mut(target)?;
        loop {
            let fits = |(connection, _): &(Connection, Instant)| {
                Arc::strong_count(&connection.addresses) <= MAX_STREAMS
                    && !matches!(&connection.sender, Sender::Http2(_, window) if window.is_claimed())
                    && connection.addresses.iter().all(|address| permits(*address))
            };
            let index = idle.iter().rposition(fits)?;
            let (connection, used_at) = &mut idle[index];
            if connection.is_closed() {
                idle.remove(index);
            } else if let Some(shared) = connection.share() {
                *used_at = Instant::now();
                return Some(shared);
            } else {
                return Some(idle.remove(index).0);
            }
        }
    }

    /// For a connection whose request and reply have both ended. An HTTP/2 connection never left the pool.
    pub fn give_back(&self, target: &Target, connection: Connection) {
        if !connection.is_http2() {
            self.put(target, connection);
        }
    }

    pub(super) fn resumption(&self) -> Resumption {
        self.resumption.get_or_init(|| Resumption::in_memory_sessions(MAX_TLS_SESSIONS)).clone()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.idle.lock().is_empty()
    }

    pub(super) fn put(&self, target: &Target, mut connection: Connection) {
        connection.reused = true;
        let mut pool = self.idle.lock();
        match pool.get_mut(target) {
            Some(idle) if idle.len() >= MAX_IDLE_CONNECTIONS => {}
            Some(idle) => idle.push((connection, Instant::now())),
            None => drop(pool.insert(target.clone(), vec![(connection, Instant::now())])),
        }
        if pool.len() > MAX_TARGETS {
            // One whose connections are all in use is empty, and loses nothing.
            let stalest = pool.iter().min_by_key(|(_, idle)| idle.iter().map(|(_, used_at)| *used_at).max());
            stalest.map(|(target, _)| target.clone()).iter().for_each(|target| drop(pool.remove(target)));
        }
    }

    /// Streams that are under way keep their connection open.
    pub(super) fn close_idle(&self) {
        self.idle.lock().retain(|_, idle| {
            idle.retain(|(connection, used_at)| used_at.elapsed() < IDLE_TIMEOUT && !connection.is_closed());
            !idle.is_empty()
        });
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}

impl Connection {
    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(..))
    }

    /// The origin's addresses, as they were checked.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// How much of one reply the origin may send ahead of the gateway's reading.
    pub fn reply_window(&self) -> usize {
        if self.is_http2() { super::STREAM_WINDOW as usize } else { super::READ_BUFFER }
    }

    pub fn is_to_proxy(&self) -> bool {
        self.forwarding.is_some()
    }

    /// False if the origin has closed it.
    pub async fn is_ready(&mut self) -> bool {
        match &mut self.sender {
            Sender::Http1(sender, _) => {
                sender.is_ready() || matches!(tokio::time::timeout(MAX_BUSY_TIME, sender.ready()).await, Ok(Ok(())))
            }
            Sender::Http2(sender, _) => sender.ready().await.is_ok(),
        }
    }

    /// The error gives the request back if none of it was sent.
    pub async fn send(
        &mut self,
        mut request: Request<Upload>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Upload>>> {
        if let Some(Forwarding { login }) = &self.forwarding
            && let Some(url) = whole_url(&request)
        {
            *request.uri_mut() = url;
            // It would make the proxy answer a TRACE itself, with an echo of its login.
            request.headers_mut().remove(MAX_FORWARDS);
            request.headers_mut().extend(login.clone().map(|login| (PROXY_AUTHORIZATION, login)));
        }
        match &mut self.sender {
            Sender::Http1(sender, task) => {
                let mut guard = AbortUnlessAnswered(Some(task));
                let answered = sender.try_send_request(request).await;
                guard.0 = None;
                answered
            }
            Sender::Http2(sender, window) => {
                request.body_mut().share(window);
                sender.try_send_request(request).await
            }
        }
    }

    pub(super) fn share(&self) -> Option<Self> {
        let Sender::Http2(sender, window) = &self.sender else { return None };
        Some(Self {
            sender: Sender::Http2(sender.clone(), window.clone()),
            addresses: self.addresses.clone(),
            forwarding: None,
            reused: true,
        })
    }

    fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender, _) => sender.is_closed(),
            Sender::Http2(sender, _) => sender.is_closed(),
        }
    }
}

fn whole_url(request: &Request<Upload>) -> Option<Uri> {
    let (host, path) = (request.headers().get(HOST)?, request.uri().path_and_query()?);
    Uri::builder().scheme("http").authority(host.as_bytes()).path_and_query(path.clone()).build().ok()
}
