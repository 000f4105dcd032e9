//! Takes a client's messages through the request path, and on to the server.
//!
//! In the place of a refused statement, the server gets a stand-in that does not parse, and the client gets the refusal
//! in the place of that syntax error. So a refusal keeps its place in a pipeline and aborts its transaction, as any
//! error does. Otherwise a `COMMIT` could save half of what the client meant to do.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use keyweir_config::refusal::{Reason, Refusal};
use tokio::io::AsyncWriteExt;

use super::{
    Connection, Ending,
    error::SqlError,
    leaks::RowWatch,
    peer::{Reader, Writer},
    pipeline::{NameChange, Pending, Pipeline, Prepared, Sent},
    statement::{Batch, StatementCall, name_change, unknown_name},
    wire::{self, Message, Name, Parameters, malformed},
};
use crate::{
    inspect::sql::{Effect, Statement},
    memory::MemoryReservation,
    relay::path::{self, Exchange},
};

/// It shows in the server's log.
const STAND_IN: &[u8] = b"refused_by_keyweir\0";
/// Past this many unanswered messages, a pipeline waits for the server. Each statement in it holds a request's place.
const MAX_UNANSWERED: usize = 256;
/// A client may send a statement and leave at once. Only after this wait does its leaving withdraw the statement.
const WITHDRAWAL_DELAY: Duration = Duration::from_secs(1);
/// The functions that libpq calls by number, for large objects. A built-in function's number never changes.
#[rustfmt::skip]
const FUNCTIONS: [(u32, &str); 13] = [
    (715, "lo_create"), (952, "lo_open"), (953, "lo_close"), (954, "loread"), (955, "lowrite"), (956, "lo_lseek"),
    (957, "lo_creat"), (958, "lo_tell"), (964, "lo_unlink"), (1004, "lo_truncate"), (3170, "lo_lseek64"),
    (3171, "lo_tell64"), (3172, "lo_truncate64"),
];

pub(super) struct Upward<'a> {
    connection: &'a Connection,
    client: &'a mut Reader,
    server: &'a mut Writer,
    batch: Batch,
    /// A stand-in has been sent, so the server will skip all up to the next `Sync`.
    has_refused: bool,
    /// A `Parse` that waits for the next message. If that binds it, the two are judged and recorded as one.
    held: Option<Parse>,
    row_watch: Option<RowWatch>,
}

struct Parse {
    whole: Bytes,
    statement: Name,
    text: Bytes,
}

/// Why a message is not sent.
enum Stop {
    /// The error for the client. The connection goes on.
    Refused(Bytes),
    Ended(Ending),
}

impl From<Ending> for Stop {
    fn from(ending: Ending) -> Self {
        Self::Ended(ending)
    }
}

impl<'a> Upward<'a> {
    pub fn new(connection: &'a Connection, client: &'a mut Reader, server: &'a mut Writer) -> Self {
        Self { connection, client, server, batch: Batch::default(), has_refused: false, held: None, row_watch: None }
    }

    pub async fn run(mut self) -> Ending {
        loop {
            if let Err(ending) = self.relay_message().await {
                return ending;
            }
        }
    }

    async fn relay_message(&mut self) -> Result<(), Ending> {
        let whole = self.receive().await?;
        let message = Message::read(&whole).map_err(Ending::refused)?;
        self.connection.check_names(&whole).await.map_err(Ending::refused)?;
        self.wait_until(Pipeline::is_clients_turn).await?;
        if message == Message::Terminate {
            self.write(&whole).await?;
            self.flush().await?;
            return Err(Ending::Terminated);
        }
        if self.connection.pipeline.lock().is_copying {
            return self.relay_copy(&message, &whole).await;
        }
        // The server may have failed a COPY before the client ended it.
        self.row_watch = None;
        if self.connection.pipeline.lock().unanswered() >= MAX_UNANSWERED {
            self.write(&wire::message(b'H', &[])).await?;
            self.wait_until(|pipeline| pipeline.unanswered() <= MAX_UNANSWERED / 2).await?;
        }

        let is_bound =
            |parse: &mut Parse| matches!(&message, Message::Bind { statement, .. } if *statement == parse.statement);
        let bound = self.held.take_if(is_bound);
        if let Some(parse) = self.held.take().filter(|_| !self.is_skipping()) {
            let prepared = self.prepare(parse).await;
            self.stand_in_for_step(prepared).await?;
        }
        match message {
            Message::Sync => {
                (self.batch, self.has_refused) = (Batch::default(), false);
                self.send(&whole, Pending::new(Sent::Sync)).await
            }
            // The server ignores these outside a COPY too, as after one that has failed.
            Message::CopyData | Message::CopyEnd | Message::Terminate => Ok(()),
            _ if self.is_skipping() => Ok(()),
            Message::Flush => {
                // The client may wait for the answers so far, while its next statement waits for a person.
                self.write(&whole).await?;
                self.flush().await
            }
            Message::Describe => self.send(&whole, Pending::new(Sent::Step)).await,
            Message::Close(name) => {
                self.send(&whole, Pending::changing(Sent::Step, Some(NameChange::Forget(name)))).await
            }
            Message::Parse { statement, text } => {
                self.held = Some(Parse { whole, statement, text });
                Ok(())
            }
            Message::Bind { portal, statement, parameters } => {
                let bound = self.bind(&whole, portal, &statement, parameters, bound).await;
                self.stand_in_for_step(bound).await
            }
            Message::Execute { portal } => {
                let executed = self.execute(&whole, &portal).await;
                self.stand_in_for_step(executed).await
            }
            Message::Query { text } => {
                let queried = self.query(&whole, text, Parameters::new()).await;
                self.stand_in_for_query(queried).await
            }
            Message::FunctionCall { function, parameters } => {
                let called = self.call_function(&whole, function, parameters).await;
                self.stand_in_for_query(called).await
            }
        }
    }

    async fn relay_copy(&mut self, message: &Message, whole: &Bytes) -> Result<(), Ending> {
        let is_last = match message {
            // The server ignores these during a COPY.
            Message::Sync | Message::Flush => return Ok(()),
            Message::CopyData => false,
            Message::CopyEnd => true,
            _ => return Err(Ending::refused(malformed("it came in the middle of a COPY"))),
        };
        let rows = match self.search_rows(whole, is_last).await {
            Ok(rows) => rows,
            Err(refusal) => {
                self.connection.pipeline.lock().refuse_copy(SqlError::new(&refusal, "").error());
                return self.end_copy(&wire::message(b'f', &[STAND_IN])).await;
            }
        };
        if let Some(exchange) = self.connection.pipeline.lock().running() {
            exchange.progress.bytes.fetch_add(rows.len() as u64, Relaxed);
        }
        self.write(&rows).await?;
        if is_last { self.end_copy(whole).await } else { Ok(()) }
    }

    /// The `CopyData` that may leave now. It is empty if there is none.
    async fn search_rows(&mut self, whole: &Bytes, is_last: bool) -> Result<Bytes, Refusal> {
        if self.row_watch.is_none() {
            self.row_watch = self.connection.watch_rows().await;
        }
        match &mut self.row_watch {
            None if is_last => Ok(Bytes::new()),
            None => Ok(whole.clone()),
            Some(watch) => {
                let rows = if is_last { Bytes::new() } else { whole.slice(wire::HEADER_SIZE..) };
                self.connection.session.work_on(rows.len(), || watch.pass(rows.clone(), is_last)).await
            }
        }
    }

    async fn end_copy(&mut self, whole: &[u8]) -> Result<(), Ending> {
        self.row_watch = None;
        self.connection.pipeline.lock().is_copying = false;
        self.write(whole).await?;
        self.write(&wire::message(b'H', &[])).await
    }

    async fn query(&mut self, whole: &Bytes, text: Bytes, parameters: Parameters) -> Result<(), Stop> {
        let mut call = self.call(text.clone());
        call.parameters = parameters;
        let exchange = self.admit(&mut call, whole.len()).await?;
        let changes = call.statements.iter().flatten().map(|statement| name_change(statement, &text, self.memory()));
        let changes: VecDeque<_> = changes.collect::<Result<_, _>>().map_err(Ending::refused)?;
        Ok(self.send(whole, Pending { changes, exchange: Some(exchange), ..Pending::new(Sent::Query) }).await?)
    }

    /// The call is judged as the query that would make it.
    async fn call_function(&mut self, whole: &Bytes, function: u32, parameters: Parameters) -> Result<(), Stop> {
        let Some((_, name)) = FUNCTIONS.iter().find(|(number, _)| *number == function) else {
            let message = "only the functions for large objects can be called by number; use SELECT";
            return Err(self.refuse(Reason::StatementNotAllowed.refuse(message)).await);
        };
        self.query(whole, format!("SELECT {name}()").into(), parameters).await
    }

    async fn prepare(&mut self, parse: Parse) -> Result<(), Stop> {
        let mut call = self.call(parse.text.clone());
        call.runs = false;
        let exchange = self.admit(&mut call, parse.whole.len()).await?;
        let prepared = self.keep(parse.text, only_statement(&mut call), None)?;
        self.define(&parse.whole, parse.statement, prepared, Some(exchange)).await
    }

    /// A statement is judged when it is bound: its parameters are known then, and planning it may run functions.
    async fn bind(
        &mut self,
        whole: &Bytes,
        portal: Name,
        statement: &Name,
        parameters: Parameters,
        parse: Option<Parse>,
    ) -> Result<(), Stop> {
        let known = self.connection.pipeline.lock().find(statement);
        let (text, statements) = match (&parse, known) {
            (Some(parse), _) => (parse.text.clone(), None),
            (None, Some(known)) => (known.text.clone(), Some(vec![known.statement.clone()])),
            (None, None) => return Err(self.refuse(unknown_name()).await),
        };
        let mut call = self.call(text.clone());
        (call.statements, call.parameters) = (statements, parameters);
        let size = whole.len() + parse.as_ref().map_or(0, |parse| parse.whole.len());
        let mut exchange = Some(self.admit(&mut call, size).await?);
        let prepared = self.keep(text, only_statement(&mut call), call.executed.pop())?;
        if let Some(parse) = parse {
            self.define(&parse.whole, parse.statement, prepared.clone(), exchange.take()).await?;
        }
        self.batch.has_run |= !prepared.statement.only_begins();
        self.define(whole, portal, prepared, exchange).await
    }

    async fn execute(&mut self, whole: &Bytes, portal: &Name) -> Result<(), Stop> {
        // A portal that no `Bind` has made is a cursor, which was judged when it was declared.
        let portal = self.connection.pipeline.lock().find(portal);
        let pending = match self.check_execution(portal.as_deref()) {
            Ok(pending) => pending,
            Err(refusal) => return Err(self.refuse(refusal).await),
        };
        self.batch.has_run |= portal.is_none_or(|portal| !portal.statement.only_begins());
        let is_deciding = pending.sent == Sent::DecidingExecute;
        self.send(whole, pending).await?;
        if is_deciding {
            self.write(&wire::message(b'H', &[])).await?;
        }
        Ok(())
    }

    /// Checks that the portal still does what it was judged for.
    fn check_execution(&mut self, portal: Option<&Prepared>) -> Result<Pending, Refusal> {
        if self.connection.terms.is_read_only {
            self.batch.add_read_only(portal.map_or(&Statement::default(), |portal| &portal.statement))?;
        }
        let Some(Prepared { text, statement, executed, .. }) = portal else { return Ok(Pending::new(Sent::Execute)) };
        if let Some(name) = &statement.executes {
            let now = self.connection.pipeline.lock().find(&Name::statement(name.as_bytes())?);
            if !now.zip(executed.as_ref()).is_some_and(|(now, then)| Arc::ptr_eq(&now, then)) {
                return Err(unknown_name());
            }
        }
        let change = name_change(statement, text, self.memory())?;
        let is_deciding = change.is_some() || matches!(statement.effect, Effect::CopyIn);
        Ok(Pending::changing(if is_deciding { Sent::DecidingExecute } else { Sent::Execute }, change))
    }

    fn call(&self, text: Bytes) -> StatementCall<'a> {
        let mut call = StatementCall::new(&self.connection.database, text);
        (call.batch, call.pipeline) = (self.batch, Some(&self.connection.pipeline));
        call
    }

    /// Takes a call of `size` bytes through the request path. The client can cancel it, or leave, while it waits there.
    async fn admit(&mut self, call: &mut StatementCall<'_>, size: usize) -> Result<Exchange, Stop> {
        let connection = self.connection;
        let (session, mut report) = (&connection.session, connection.report());
        let active = session.gateway.active();
        let left = async {
            tokio::time::sleep(WITHDRAWAL_DELAY).await;
            self.client.until_closed().await;
        };
        let admitted = tokio::select! {
            biased;
            admitted = path::admit(session, &active, call, &mut report) => Some(admitted),
            () = connection.registration.backend.cancelled.notified() => None,
            () = left => return Err(Ending::ClientClosed.into()),
        };
        let refusal = match admitted {
            Some(Ok(cleared)) => {
                cleared.exchange.progress.bytes.store(size as u64, Relaxed);
                return Ok(cleared.exchange);
            }
            Some(Err(refusal)) => refusal,
            None => report.deny(session, Reason::ClientClosed.refuse("the client cancelled the statement")).await,
        };
        let mut error = SqlError::new(&refusal, &report.id);
        if let Some(words) = &call.syntax_error {
            error = error.with_syntax_error(words);
        }
        Err(Stop::Refused(error.error()))
    }

    /// Records a refusal that comes before the request path.
    async fn refuse(&mut self, refusal: Refusal) -> Stop {
        Stop::Refused(self.connection.deny(refusal).await.error())
    }

    async fn stand_in_for_query(&mut self, outcome: Result<(), Stop>) -> Result<(), Ending> {
        self.batch = Batch::default();
        self.stand_in(outcome, wire::message(b'Q', &[STAND_IN]), Sent::Query).await
    }

    async fn stand_in_for_step(&mut self, outcome: Result<(), Stop>) -> Result<(), Ending> {
        self.has_refused |= outcome.is_err();
        // It has a name, so that it leaves the client's unnamed statement alone.
        self.stand_in(outcome, wire::message(b'P', &[STAND_IN, STAND_IN, &[0, 0]]), Sent::Step).await
    }

    async fn stand_in(&mut self, outcome: Result<(), Stop>, stand_in: Bytes, sent: Sent) -> Result<(), Ending> {
        match outcome {
            Ok(()) => Ok(()),
            Err(Stop::Ended(ending)) => Err(ending),
            Err(Stop::Refused(error)) => {
                self.send(&stand_in, Pending { refusal: Some(error), ..Pending::new(sent) }).await
            }
        }
    }

    fn keep(
        &self,
        text: Bytes,
        statement: Statement,
        executed: Option<Arc<Prepared>>,
    ) -> Result<Arc<Prepared>, Ending> {
        Prepared::new(text, statement, executed, self.memory()).map_err(Ending::refused)
    }

    async fn define(
        &mut self,
        whole: &Bytes,
        name: Name,
        prepared: Arc<Prepared>,
        exchange: Option<Exchange>,
    ) -> Result<(), Stop> {
        let pending = Pending::changing(Sent::Step, Some(NameChange::Define(name, prepared)));
        Ok(self.send(whole, Pending { exchange, ..pending }).await?)
    }

    fn is_skipping(&self) -> bool {
        self.has_refused || self.connection.pipeline.lock().is_skipping
    }

    fn memory(&self) -> MemoryReservation {
        self.connection.session.memory.for_buffers(&self.connection.session.gateway.active().config.limits)
    }

    /// The client's next message, counted against its session's memory for as long as a part of it is held.
    async fn receive(&mut self) -> Result<Bytes, Ending> {
        if !self.client.has_message() {
            self.flush().await?;
        }
        let size = self.client.next_size().await.map_err(Ending::refused)?.ok_or(Ending::ClientClosed)?;
        let session = &self.connection.session;
        let mut memory = session.memory.for_body(&session.gateway.active().config.limits);
        memory.grow(size).map_err(Ending::refused)?;
        Ok(memory.hold(self.client.take(size).await.ok_or(Ending::ClientClosed)?))
    }

    async fn wait_until(&mut self, is_ready: impl Fn(&Pipeline) -> bool) -> Result<(), Ending> {
        while !is_ready(&self.connection.pipeline.lock()) {
            self.flush().await?;
            self.connection.answered.notified().await;
        }
        Ok(())
    }

    async fn send(&mut self, whole: &[u8], pending: Pending) -> Result<(), Ending> {
        self.connection.update(|pipeline| pipeline.push(pending));
        self.write(whole).await
    }

    async fn write(&mut self, whole: &[u8]) -> Result<(), Ending> {
        self.server.write_all(whole).await.map_err(|_| Ending::ServerClosed)
    }

    async fn flush(&mut self) -> Result<(), Ending> {
        self.server.flush().await.map_err(|_| Ending::ServerClosed)
    }
}

/// The statement of a `Parse`, which may be empty. The server fails one that has several.
fn only_statement(call: &mut StatementCall<'_>) -> Statement {
    call.statements.take().into_iter().flatten().next().unwrap_or_default()
}
