//! Serves HTTP/1.1 or HTTP/2 on one connection.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use futures_util::FutureExt;
use http::{HeaderValue, Method, Request, StatusCode, header::CONNECTION};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use keyweir_config::{host::Host, localhost, refusal::Reason};
use tokio_util::task::TaskTracker;

use super::{Dialled, half_close::ClientStream, resets::ResetWatcher};
use crate::{
    relay::{
        self,
        http::{ClientConnection, Reply},
    },
    session::{Gateway, Session},
    stream::Stream,
    upstream::CLIENT_WINDOW,
    wake::only_when_woken,
};

/// Longer than any client keeps an unused connection, so that the client is the one to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_STREAMS: u32 = 256;
/// What an upload whose origin has stalled may hold. With equal windows, one such would stop the whole connection.
const STREAM_WINDOW: u32 = CLIENT_WINDOW as u32;
const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;
const BUFFER: usize = CLIENT_WINDOW;
/// hyper has no other way to tell this error from other malformed requests.
const INVALID_TARGET: &str = "invalid URI";
const BAD_TARGET: &str = "a request's target holds a character that must be percent-encoded, such as \" (%22), \
                          < (%3C), > (%3E), ` (%60) or a space (%20)";
const BAD_HTTP2_REQUEST: &str = "an HTTP/2 request is malformed; most often its target holds a character that must be \
                                 percent-encoded, such as \" (%22), < (%3C), > (%3E), ` (%60) or a space (%20)";

/// Runs HTTP/2's streams where the gateway can wait for them.
#[derive(Clone)]
struct Tracked(TaskTracker);

pub(super) async fn serve_workload(
    session: Arc<Session>,
    stream: impl Stream,
    is_http2: bool,
    mut client: ClientConnection,
    dialled: Dialled,
) {
    if localhost::is_localhost(&dialled.host)
        && let Some(hosts) = local_hosts(&session).remove(&dialled.port)
    {
        // The port was found by its number, so no name has been looked up.
        client.looked_up = None;
        client.local_hosts = hosts;
    }
    let client = Arc::new(client);
    let answer = |request| relay::http::answer(session.clone(), client.clone(), request);
    let refuse = |reason, detail| dialled.refuse(&session, reason, detail);
    serve(&session.gateway, stream, is_http2, answer, refuse).await;
}

/// Each port of `localhost` that the session's providers name, with the hosts by which they name it.
pub fn local_hosts(session: &Session) -> BTreeMap<u16, Vec<Host>> {
    let active = session.gateway.active();
    let providers = session.profile(&active).into_iter().flat_map(|profile| &profile.providers);
    localhost::named_ports(providers.flat_map(|provider| &provider.rules.hosts))
}

/// Calls `refuse`, with a reason and a detail, for whatever the client sent that never became a request.
pub async fn serve<F>(
    gateway: &Arc<Gateway>,
    stream: impl Stream,
    is_http2: bool,
    answer: impl Fn(Request<Incoming>) -> F,
    refuse: impl Fn(&'static str, &'static str),
) where
    F: Future<Output = Reply> + Send + 'static,
{
    let limits = gateway.active().config.limits;
    let was_used = AtomicBool::new(false);
    let answer = |request: Request<Incoming>| {
        was_used.store(true, Relaxed);
        let may_close = !is_http2 && request.method() != Method::CONNECT;
        when_it_may_leave(gateway.clone(), Box::pin(answer(request)), may_close).map(Ok::<_, Infallible>)
    };
    let ended = if is_http2 {
        let mut builder = http2::Builder::new(Tracked(gateway.tasks.clone()));
        builder.max_header_list_size(limits.headers.0 as u32).max_concurrent_streams(MAX_STREAMS);
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        let stream = ResetWatcher::new(stream, || refuse(Reason::BadPath.as_str(), BAD_HTTP2_REQUEST));
        let connection = Box::pin(builder.serve_connection(TokioIo::new(stream), service_fn(answer)));
        drive(gateway, connection, &was_used, true, |connection| connection.graceful_shutdown()).await
    } else {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        builder.max_buf_size(BUFFER.max(limits.headers.0)).max_header_size(limits.headers.0);
        builder.half_close(true).preserve_header_case(true);
        let client = ClientStream::new(stream);
        let service = service_fn(|request| {
            let client = client.clone();
            client.set_awaits_reply(true);
            answer(request).inspect(move |_| client.set_awaits_reply(false))
        });
        let connection = Box::pin(builder.serve_connection(TokioIo::new(client.clone()), service).with_upgrades());
        tokio::select! {
            biased;
            ended = drive(gateway, connection, &was_used, false, |connection| connection.graceful_shutdown()) => ended,
            () = client.left(limits.first_byte.0) => return,
        }
    };
    match ended {
        None => refuse("handshake_failed", "no request came within `[limits] handshake`"),
        Some(Err(error)) if error.is_parse_too_large() => {
            refuse(Reason::TooLarge.as_str(), "a request's headers are past `[limits] headers`");
        }
        Some(Err(error)) if error.is_parse() && error.to_string() == INVALID_TARGET => {
            refuse(Reason::BadPath.as_str(), BAD_TARGET);
        }
        Some(Err(error)) if error.is_parse() || (error.is_incomplete_message() && !was_used.load(Relaxed)) => {
            refuse("unknown_protocol", "it sent something that is not a whole HTTP request");
        }
        Some(_) => {}
    }
}

/// Waits for a reply, and for the moment at which it may leave.
///
/// A retired process ends an HTTP/1.1 connection with its next reply. To close an idle one would fail a request that
/// the client sends at that moment.
async fn when_it_may_leave(gateway: Arc<Gateway>, reply: impl Future<Output = Reply>, may_close: bool) -> Reply {
    let mut reply = reply.await;
    if gateway.audit.is_busy() {
        // Under load, the replies that are ready leave one after another, which wakes their clients less often. With
        // one request at a time, this would only delay it.
        tokio::task::yield_now().await;
    }
    if gateway.takeover.before_reply().await && may_close && reply.status() != StatusCode::SWITCHING_PROTOCOLS {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}

/// `None` if the first request does not come in time.
async fn drive<C: Future>(
    gateway: &Gateway,
    mut connection: Pin<Box<C>>,
    was_used: &AtomicBool,
    is_http2: bool,
    close_when_idle: impl FnOnce(Pin<&mut C>),
) -> Option<C::Output> {
    let draining = only_when_woken(gateway.draining.cancelled());
    let timeout = gateway.active().config.limits.handshake.0;
    let unused = only_when_woken(async {
        tokio::time::sleep(timeout).await;
        if was_used.load(Relaxed) {
            std::future::pending::<()>().await;
        }
    });
    // HTTP/2 can say that it is closing, and fail no request. But a client expects a new connection to take one.
    let retired = async {
        only_when_woken(gateway.takeover.retired.cancelled()).await;
        // This needs no waker: requests arrive while the connection is polled, just before it.
        poll_fn(|_| if was_used.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }).await;
    };
    tokio::select! {
        biased;
        ended = &mut connection => return Some(ended),
        () = unused => return None,
        () = draining => close_when_idle(connection.as_mut()),
        () = retired, if is_http2 => close_when_idle(connection.as_mut()),
    }
    Some(connection.await)
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tracked {
    fn execute(&self, future: F) {
        self.0.spawn(future);
    }
}
